package delivery

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestARunIsCancelledAtItsLimitAndAbandonedOnceAfterThat(t *testing.T) {
	const limit, stuckAfter = time.Minute, 30 * time.Second
	hung, busy := &slot{phase: begun, task: task{job: new(Job)}}, &slot{task: task{job: new(Job)}}
	ss := slots{all: []*slot{hung, busy, {phase: resting}, {phase: vacant}}}
	for _, step := range []struct {
		at   time.Duration
		want [3]int // cancelled, abandoned, stalled
	}{
		{0, [3]int{0, 0, 0}},
		{stuckAfter, [3]int{0, 0, 1}},
		{limit, [3]int{1, 0, 1}},
		{limit + abandonAfter/2, [3]int{0, 0, 1}},
		{limit + abandonAfter, [3]int{0, 1, 1}},
		{2 * limit, [3]int{0, 0, 1}},
	} {
		busy.phase = begun // it has started another run
		f := ss.inspect(time.Unix(0, 0).Add(step.at), limit, stuckAfter)
		assert.Equal(t, step.want, [3]int{len(f.cancel), len(f.abandon), f.stalled}, "after %v", step.at)
	}
}

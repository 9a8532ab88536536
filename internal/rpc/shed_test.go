package rpc

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

const ms = time.Millisecond

func after(runs ...time.Duration) *runTime {
	r := new(runTime)
	for range 20 {
		for _, d := range runs {
			r.observe(d, false)
		}
	}
	return r
}

func TestARequestFitsIfItHasTimeForAUsualRun(t *testing.T) {
	assert.True(t, after(100*ms).fits(140*ms, time.Second))
	assert.False(t, after(100*ms).fits(110*ms, time.Second))
	assert.False(t, after(50*ms, 150*ms).fits(160*ms, time.Second), "runs that vary need more")
}

func TestARequestThatHasHardlyWaitedRunsWhateverTheEstimate(t *testing.T) {
	assert.True(t, after(time.Minute).fits(time.Second, 10*ms))
}

func TestRunsThatAreCutShortOnlyRaiseTheEstimate(t *testing.T) {
	r := after(100 * ms)
	for range 50 {
		r.observe(ms, true)
	}
	assert.False(t, r.fits(110*ms, time.Second))
	for range 50 {
		r.observe(150*ms, true)
	}
	assert.False(t, r.fits(250*ms, time.Second))
}

func TestAHandlerIsSlowFromAMillisecondOn(t *testing.T) {
	assert.False(t, after(ms/2).isSlow())
	assert.True(t, after(2*ms).isSlow())
}

func TestOneRequestThatDoesNotFitRunsNowAndThen(t *testing.T) {
	r, now := after(100*ms), epoch.UnixNano()
	assert.Equal(t, []bool{true, false, true}, []bool{r.probe(now), r.probe(now + int64(time.Second)), r.probe(now + int64(2*time.Second))})
}

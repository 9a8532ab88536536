package ops

import (
	"slices"

	"github.com/colonymq/colony/internal/names"
)

// Copies returns how many standby copies the queue has, in NSQ messages.
func (q *Queue) Copies() int {
	if q.copies == nil {
		return 0
	}
	return q.copies.Total()
}

// unpaired returns how many of the queue's copies have no original, at the least. It
// goes by the counts alone, and by the rule that a pair never shares a node.
func (q *Queue) unpaired() int {
	if q.copies == nil {
		return 0
	}
	least := max(q.Copies()-q.Total(), 0)
	for n, copies := range q.copies.nodes {
		least = max(least, copies-(q.Total()-q.nodes[n]))
	}
	return least
}

// holdOnlyCopies turns a queue on a twin into an empty queue with those copies. It is
// for a twin whose original topic is gone.
func (q *Queue) holdOnlyCopies() {
	if q.copies == nil {
		twin := *q
		q.copies, q.onlyTwin, q.Count, q.Clients, q.Paused, q.nodes = &twin, true, Count{}, 0, false, nil
	}
}

// foldTwins makes each queue on a twin a part of the queue whose copies it holds, and
// adds that queue if it is missing. The result is sorted.
func foldTwins(queues []*Queue) []*Queue {
	originals, byName := map[string]string{}, map[[2]string]*Queue{}
	for _, q := range queues {
		originals[names.Twin(q.Topic)], byName[[2]string{q.Topic, q.Channel}] = q.Topic, q
	}
	var folded []*Queue
	for _, q := range queues {
		topic, isTwin := originals[q.Topic]
		switch original := byName[[2]string{topic, q.Channel}]; {
		case !isTwin:
			if q.Channel == names.DeadChannel && names.MayBeTwin(q.Topic) {
				q.Dead = true
				q.holdOnlyCopies()
			}
			folded = append(folded, q)
		case original != nil:
			original.copies = q
		case names.IsDurable(q.Channel):
			folded = append(folded, &Queue{Topic: topic, Channel: q.Channel, Dead: isDead(topic, q.Channel), copies: q, onlyTwin: true, answered: q.answered})
		}
	}
	slices.SortFunc(folded, compareQueues)
	return folded
}

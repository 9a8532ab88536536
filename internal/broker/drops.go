package broker

import (
	"context"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
)

// countDrops reports the messages that nsqd dropped from a full ephemeral
// channel. nsqd drops the newest messages and tells nobody, so the receiver may
// never see a gap. But nsqd includes them in the channel's message count, so a
// message that it had counted at the previous check, and that is now neither
// queued nor received, has been dropped.
func (l *Link) countDrops() {
	if l.limits.name(l.feed.Channel) != l.feed.Channel || names.IsDurable(l.feed.Channel) {
		return
	}
	missing := func(put int, now ChannelStats) int {
		return put - now.Depth - now.Deferred - int(l.firstDeliveries.Load())
	}

	// The channel may be older than this link.
	before, _ := l.stats(l.life)
	known := max(0, missing(before.Messages, before))
	for settled := true; wait.Sleep(l.life, time.Second, nil); {
		if !l.saturated.Swap(false) && settled {
			continue // only a link that has used up its RDY can fall behind
		}
		now, err := l.stats(l.life)
		if err != nil {
			settled = false
			continue
		}
		// nsqd's counters are not read atomically. While they are changing, leave a
		// margin for the messages that may be on their way.
		lost := missing(before.Messages, now)
		settled = now == before
		if !settled {
			_, ready := l.Load()
			lost -= now.InFlight + ready
		}
		if lost > known {
			l.feed.Dropped(l.Node, lost-known)
			known = lost
		}
		before = now
	}
}

func (l *Link) stats(ctx context.Context) (ChannelStats, error) {
	topics, err := l.Node.Stats(ctx, l.limits.name(l.feed.Topic), l.limits.name(l.feed.Channel))
	if err != nil || len(topics) == 0 || len(topics[0].Channels) == 0 {
		return ChannelStats{}, errDown
	}
	return topics[0].Channels[0], nil
}

package broker

import (
	"errors"
	"net/url"
	"time"
)

// After a kill, nsqd may read a message from its disk twice, with the same ID. If both
// are then in flight, it counts two against the client's RDY, but takes only one FIN. The
// difference never goes, and once it has reached the RDY count, nsqd delivers nothing more
// on that connection. So a link that finds such a difference closes, and is opened again.

// auditDelay is how long a link gathers unmatched deliveries before it asks nsqd about them.
const auditDelay = 500 * time.Millisecond

var errMiscounted = errors.New("it has delivered a message twice under one ID, and counts the second as in flight for good")

// clientStats is what nsqd says of one connection.
type clientStats struct {
	Agent     string `json:"user_agent"`
	Delivered int    `json:"message_count"`
	Finished  int    `json:"finish_count"`
	Requeued  int    `json:"requeue_count"`
	InFlight  int    `json:"in_flight_count"`
}

func (s clientStats) timedOut() int { return s.Delivered - s.Finished - s.Requeued - s.InFlight }

// statsOf returns what the node says of a subscribed connection, or nil if it does not list that.
func (n *Node) statsOf(c *conn, topic, channel string) (*clientStats, error) {
	stats, err := get[struct {
		Topics []struct {
			Channels []struct{ Clients []clientStats }
		}
	}](c.life, n.api, "/stats", url.Values{"format": {"json"}, "topic": {topic}, "channel": {channel}, "include_mem": {"false"}})
	for _, t := range stats.Topics {
		for _, ch := range t.Channels {
			for _, client := range ch.Clients {
				if client.Agent == c.agent {
					return &client, nil
				}
			}
		}
	}
	return nil, err
}

// noteUnmatched counts a delivery for which nsqd takes no FIN or REQ. The caller holds mu.
func (l *Link) noteUnmatched() {
	l.unmatched++
	l.auditSoon()
}

func (l *Link) auditSoon() {
	if !l.auditing && l.life.Err() == nil {
		l.auditing = true
		time.AfterFunc(auditDelay, l.audit)
	}
}

// audit closes the link unless timeouts explain all its unmatched deliveries.
func (l *Link) audit() {
	l.mu.Lock()
	unmatched := l.unmatched
	l.auditing = false
	l.mu.Unlock()

	switch stats, err := l.Node.statsOf(l.conn, l.limits.name(l.feed.Topic), l.limits.name(l.feed.Channel)); {
	case err != nil:
		l.mu.Lock()
		defer l.mu.Unlock()
		l.auditSoon()
	case stats != nil && unmatched > stats.timedOut():
		l.fail(errMiscounted)
	}
}

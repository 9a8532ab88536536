package replica

import (
	"errors"
	"time"

	"github.com/colonymq/colony/internal/wire"
)

var errOutvoted = errors.New("another replica counts nsqd that this one does not, so this one cannot use the cache; " +
	"give every replica the same Config.NSQD, or only Config.Lookupd")

// HeardOf takes a roster note of another instance. The quorum allows for the nsqd
// that it counts and this instance does not.
func (s *Store) HeardOf(from *wire.Header, note *wire.Note) {
	cluster := s.config.Cluster.Snapshot()
	s.mu.Lock()
	s.quorum.hear(cluster, from.Token, from.Name == s.config.Name, note, time.Now())
	differ := len(s.quorum.reports) > 0
	s.mu.Unlock()
	if differ {
		s.wakeup.Send()
	}
}

// disagreement returns an error if the cache is in use, and Config.NSQD differs so
// much among the replicas that this one cannot have a quorum.
func (s *Store) disagreement() error {
	cluster := s.config.Cluster.Snapshot()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.started.Load() && s.quorum.outvoted(cluster, time.Now()) {
		return errOutvoted
	}
	return nil
}

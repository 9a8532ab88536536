package main

import (
	"context"
	"errors"
	"time"

	"github.com/colonymq/colony"
)

// The replicas' name, and the content types that they handle.
const (
	service = "messaging"

	anyone     = "anyone"
	everyone   = "everyone"
	cacheStore = "cache-store"
	cacheLoad  = "cache-load"
)

// An entry is a key of the cache, as one instance sees it.
type entry struct {
	Key, Value string
	Found      bool
	Instance   string
}

// handle makes s a replica. Once it has returned, every call can reach s.
func handle(s *colony.Service) error {
	here := func(context.Context, colony.Message) ([]byte, error) { return []byte("here"), nil }
	store := func(ctx context.Context, e entry) (entry, error) {
		e.Found, e.Instance = true, s.ID
		return e, s.Cache().Set(ctx, e.Key, []byte(e.Value), time.Hour)
	}
	load := func(ctx context.Context, e entry) (entry, error) {
		value, found, err := s.Cache().Get(ctx, e.Key)
		return entry{Key: e.Key, Value: string(value), Found: found, Instance: s.ID}, err
	}
	return errors.Join(
		s.Handle(anyone, here),
		s.Handle(everyone, here, colony.Broadcast()),
		s.Handle(cacheStore, colony.JSON(store)),
		s.Handle(cacheLoad, colony.JSON(load)),
	)
}

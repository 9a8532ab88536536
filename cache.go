package colony

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/colonymq/colony/internal/wire"
)

// A Cache is shared by the replicas of one service, and invisible to others.
// Each replica holds a copy, from the time any of them first uses it. Keys are
// any text, and values are copied on the way in and out.
//
// After Set, Delete or DeletePrefix has returned nil, no replica returns an older
// value. A miss is always possible: entries are evicted, and a replica that cannot
// prove that it is current misses until it has caught up.
type Cache struct{ s *Service }

// Cache returns the service's cache. It costs nothing until it is used.
func (s *Service) Cache() *Cache { return &Cache{s} }

// Get reads a key from this replica's copy. Only the first use waits, for that
// copy to arrive.
func (c *Cache) Get(ctx context.Context, key string) (value []byte, ok bool, err error) {
	err = c.s.invalid
	if err == nil {
		value, ok, err = c.s.store.Get(ctx, wire.Key{Name: key})
	}
	if err != nil {
		return nil, false, c.s.failure("cache get", key, err)
	}
	c.s.countLookup("", ok)
	if !ok {
		return nil, false, nil
	}
	return wire.Copy(value), true, nil
}

// Set stores a value for ttl, or until it is evicted if ttl is 0. It returns
// once every live replica has it; a dead one delays it by at most 3 s, once. A
// value that exceeds Config.CacheBytes or nsqd's message size gets
// [ErrTooLarge]. After any other error the value may or may not be stored.
func (c *Cache) Set(ctx context.Context, key string, value []byte, ttl time.Duration) error {
	err := c.check(ttl)
	if err == nil {
		err = c.s.store.Set(ctx, wire.Key{Name: key}, value, ttl)
	}
	return c.s.failure("cache set", key, err)
}

// Delete removes a key, with the guarantee of Set.
func (c *Cache) Delete(ctx context.Context, key string) error {
	err := c.s.invalid
	if err == nil {
		err = c.s.store.Delete(ctx, wire.Key{Name: key})
	}
	return c.s.failure("cache delete", key, err)
}

// DeletePrefix is Delete for every key that starts with prefix, including those
// that Fetch is loading. It takes one write, however many keys there are. The
// empty prefix clears the service's own keys, and leaves its cached queries.
func (c *Cache) DeletePrefix(ctx context.Context, prefix string) error {
	err := c.s.invalid
	if err == nil {
		err = c.s.store.DeletePrefix(ctx, wire.Key{Name: prefix})
	}
	return c.s.failure("cache delete prefix", prefix, err)
}

// Fetch returns the value of a key, which it loads and stores for ttl if it is
// missing. However many ask at once, on all replicas, one load runs. Its result
// is not stored over a Set or Delete made meanwhile, and its error not at all.
// A value that is too large for Set is returned, and not stored.
//
// Others may be waiting for the load, so its context has ctx's values but is
// not cancelled with it. It ends at ctx's deadline or after Config.Timeout,
// whichever is later. Once the cache has been unavailable for 3 s, Fetch just
// loads, and stores nothing.
func (c *Cache) Fetch(ctx context.Context, key string, ttl time.Duration, load func(context.Context) ([]byte, error)) ([]byte, error) {
	err := c.check(ttl)
	if load == nil {
		err = errors.New("the load function is nil")
	}
	if err != nil {
		return nil, c.s.failure("cache fetch", key, err)
	}
	value, loaded, err := c.s.store.Fetch(ctx, wire.Key{Name: key}, ttl, func(ctx context.Context) (value []byte, err error) {
		defer c.s.recovered(&err)
		value, err = load(ctx)
		return bytes.Clone(value), err
	})
	if err != nil {
		return nil, c.s.failure("cache fetch", key, err)
	}
	c.s.countLookup("", !loaded)
	return bytes.Clone(value), nil
}

func (c *Cache) check(ttl time.Duration) error {
	if ttl < 0 {
		return fmt.Errorf("the TTL is negative (%v); 0 means no expiry", ttl)
	}
	return c.s.invalid
}

// Invalidate removes a cached query's response from every replica of this
// service, which must be the one that answers it. An answer that is still being
// computed is not stored. The guarantee is that of [Cache.Delete].
func (s *Service) Invalidate(ctx context.Context, contentType, cacheKey string) error {
	err := s.invalid
	switch {
	case contentType == "":
		err = errNoContentType
	case cacheKey == "":
		err = errors.New("the cache key is empty")
	case err == nil:
		err = s.store.Delete(ctx, wire.Key{Space: contentType, Name: cacheKey})
	}
	if err == nil {
		v := s.instance.Roster.View()
		if others := v.Consumers(contentType); len(others) > 0 && !v.MayAnswer(s.Name, contentType) {
			err = fmt.Errorf("service %q answers it and holds its responses, so invalidate them there", others[0].Members[0].Name)
		}
	}
	return s.failure("invalidate", contentType, err)
}

package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/colonymq/colony"
	"github.com/nats-io/nats.go/jetstream"
)

// A store is what the cache rows need of either side. A miss is an error.
type store struct {
	set func(key string, value []byte) error
	get func(key string) ([]byte, error)
}

var errMiss = errors.New("a key that was stored is missing")

const keyCount = 1024

func key(i int) string { return fmt.Sprint("key-", i) }

// stocked fills a store, and returns what is in it.
func stocked(t *trial, s store) (keys []string, values [][]byte) {
	values = buffers(keyCount, t.size)
	for k, v := range values {
		keys = append(keys, key(k))
		t.check(s.set(keys[k], fill(v, k, 0)))
	}
	return keys, values
}

func reads(open func(*trial) store) side {
	return func(t *trial) result {
		s := open(t)
		keys, values := stocked(t, s)
		return t.closedLoop(func(caller int) func(int) error {
			return func(seq int) error {
				k := (caller*31 + seq) % keyCount
				v, err := s.get(keys[k])
				return answered(v, values[k], err)
			}
		})
	}
}

// writes gives each key one writer, so that its last value is known and can be read back.
func writes(open func(*trial) store) side {
	return func(t *trial) result {
		s := open(t)
		keys, values := stocked(t, s)
		res := t.closedLoop(func(caller int) func(int) error {
			return func(seq int) error {
				k := (caller + seq*t.callers) % keyCount
				return s.set(keys[k], fill(values[k], k, seq+1))
			}
		})
		for k := range keys {
			v, err := s.get(keys[k])
			t.check(answered(v, values[k], err))
		}
		return res
	}
}

// colonyCache writes at one replica and reads at another.
func colonyCache(t *trial) store {
	var caches [replicas]*colony.Cache
	for i := range caches {
		caches[i] = t.open(server).Cache()
		_, _, err := caches[i].Get(t.ctx, key(0)) // waits until this replica holds a copy
		t.check(err)
	}
	return store{
		set: func(key string, value []byte) error { return caches[0].Set(context.Background(), key, value, 0) },
		get: func(key string) ([]byte, error) {
			v, ok, err := caches[1].Get(context.Background(), key)
			if err == nil && !ok {
				err = errMiss
			}
			return v, err
		},
	}
}

// colonyQueries stores a value by asking for its echo once. After that it sends only the key, as a KV Get does.
func colonyQueries(t *trial) store {
	for range replicas {
		t.serve(echo)
	}
	s := t.open(client)
	query := func(key string, p []byte) (colony.Message, error) {
		m := s.NewMessage(subject, p)
		m.CacheKey, m.CacheTTL = key, time.Hour
		return s.Call(context.Background(), m)
	}
	return store{
		set: func(key string, value []byte) error {
			_, err := query(key, value)
			return err
		},
		get: func(key string) ([]byte, error) {
			r, err := query(key, nil)
			if err == nil && !r.CacheHit {
				err = errMiss
			}
			return r.Payload, err
		},
	}
}

// natsKV keeps one copy, in memory: its fastest form, where colony keeps three.
func natsKV(t *trial) store {
	kv, ctx := t.bucket(), t.deadline()
	return store{
		set: func(key string, value []byte) error {
			_, err := kv.Put(ctx, key, value)
			return err
		},
		get: func(key string) ([]byte, error) {
			entry, err := kv.Get(ctx, key)
			if err != nil {
				return nil, err
			}
			return entry.Value(), nil
		},
	}
}

func (t *trial) bucket() jetstream.KeyValue {
	kv, err := t.jetStream().CreateKeyValue(t.ctx, jetstream.KeyValueConfig{Bucket: subject, Storage: jetstream.MemoryStorage})
	t.check(err)
	return kv
}

// watchedMap reads from a local map that a watch of the bucket keeps up to date. Unlike colony's cache, it may
// return a value after a newer Put has succeeded, and for as long as it is cut off. Its set waits for the watch.
func watchedMap(t *trial) store {
	type entry struct {
		value    []byte
		revision uint64
	}
	var mu sync.RWMutex
	entries := map[string]entry{}
	read := func(key string) entry {
		mu.RLock()
		defer mu.RUnlock()
		return entries[key]
	}

	kv, ctx := t.bucket(), t.deadline()
	watcher, err := kv.WatchAll(t.ctx)
	t.check(err)
	var watching sync.WaitGroup
	watching.Go(func() {
		for e := range watcher.Updates() {
			if e != nil { // nil marks the end of the initial values
				mu.Lock()
				entries[e.Key()] = entry{e.Value(), e.Revision()}
				mu.Unlock()
			}
		}
	})
	t.cleanup(func() {
		_ = watcher.Stop() // it fails only if a failed trial has stopped the watch already
		watching.Wait()
	})
	return store{
		set: func(key string, value []byte) error {
			revision, err := kv.Put(ctx, key, value)
			if err != nil {
				return err
			}
			return t.await("the watch", func() bool { return read(key).revision >= revision })
		},
		get: func(key string) ([]byte, error) {
			if e := read(key); e.revision != 0 {
				return e.value, nil
			}
			return nil, errMiss
		},
	}
}

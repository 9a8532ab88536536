package cache

import (
	"maps"
	"slices"
	"strings"

	"github.com/anishathalye/porcupine"
)

type kind int

const (
	write       kind = iota // a Set or Delete that returned nil
	failedWrite             // one that did not, and so may show at any time
	prefixWrite             // a DeletePrefix that returned nil; one that did not allows nothing new
	read                    // a Get that hit; a miss is always legal, and is left out
)

// An operation is one call. Each write has a value of its own, which for a
// Delete is one that no read can return.
type operation struct {
	kind       kind
	key, value string
	from, to   int64
}

// Replicas may differ while a write is under way, so the model sees a write as
// two instants.
type (
	begin struct{ value string }
	end   struct{ value string }
	hit   struct{ value string }
)

// A register maps each value that a read may return to the state of its write.
type register map[string]progress

type progress struct {
	returned bool
	replaces []string // the values whose writes had returned when this one began
}

// model allows a value from when its write begins until a write that began after
// that one returned has itself returned.
var model = porcupine.Model{
	Init: func() any { return register{} },
	Step: func(state, input, _ any) (bool, any) {
		r := state.(register)
		switch op := input.(type) {
		case begin:
			var replaces []string
			for value, p := range r {
				if p.returned {
					replaces = append(replaces, value)
				}
			}
			slices.Sort(replaces)
			r = maps.Clone(r)
			r[op.value] = progress{replaces: replaces}
		case end:
			r = maps.Clone(r)
			for _, value := range r[op.value].replaces {
				delete(r, value)
			}
			r[op.value] = progress{returned: true}
		case hit:
			_, legal := r[op.value]
			return legal, r
		}
		return true, r
	},
	Equal: func(a, b any) bool {
		return maps.EqualFunc(a.(register), b.(register), func(p, q progress) bool {
			return p.returned == q.returned && slices.Equal(p.replaces, q.replaces)
		})
	},
}

// withoutPrefixes replaces each DeletePrefix with a Delete of every key under it.
func withoutPrefixes(history []operation) (plain []operation) {
	keys := map[string]bool{}
	for _, op := range history {
		if op.kind != prefixWrite {
			keys[op.key], plain = true, append(plain, op)
		}
	}
	for _, op := range history {
		for key := range keys {
			if op.kind == prefixWrite && strings.HasPrefix(key, op.key) {
				plain = append(plain, operation{write, key, op.value, op.from, op.to})
			}
		}
	}
	return plain
}

// staleKeys returns the keys whose history the model does not allow.
func staleKeys(history []operation) (stale []string) {
	byKey := map[string][]porcupine.Operation{}
	for _, op := range withoutPrefixes(history) {
		add := func(input any, from, to int64) {
			byKey[op.key] = append(byKey[op.key], porcupine.Operation{Input: input, Call: from, Return: to})
		}
		switch op.kind {
		case read:
			add(hit{op.value}, op.from, op.to)
		case write:
			add(end{op.value}, op.to, op.to)
			fallthrough
		case failedWrite:
			add(begin{op.value}, op.from, op.from)
		}
	}
	for key, operations := range byKey {
		if !porcupine.CheckOperations(model, operations) {
			stale = append(stale, key)
		}
	}
	slices.Sort(stale)
	return stale
}

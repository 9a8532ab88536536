package ops

import (
	"slices"
	"strings"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

// A Selection picks dead letters from a queue. The zero value picks all.
type Selection struct {
	// IDs, if not empty, holds the message IDs to pick.
	IDs map[string]bool
	// Reason is text that a letter's reason must contain.
	Reason string
}

func (s Selection) all() bool { return len(s.IDs) == 0 && s.Reason == "" }

func (s Selection) picks(m Message) bool {
	return (len(s.IDs) == 0 || s.IDs[m.ID]) && strings.Contains(m.Reason, s.Reason)
}

// picksFrom reports whether the selection picks any of the letters in an NSQ message.
func (s Selection) picksFrom(l deadLetter) bool {
	return s.all() || slices.ContainsFunc(unpack(l.Message), s.picks)
}

// A division is an NSQ message of dead letters, divided by a selection. Such a message has
// several letters if an instance has given them up together.
type division struct {
	deadLetter
	picked []Message
	body   []byte // the picked letters as an NSQ message, perhaps without numbers
	rest   []byte // the others as an NSQ message, or nil
}

// divide gives the rest new numbers, since the removal of the whole message takes with it
// every copy that has the old ones.
func (s Selection) divide(l deadLetter, counter *numbers.Counter) division {
	all := unpack(l.Message)
	d := division{deadLetter: l, body: l.Body}
	d.picked = slices.DeleteFunc(slices.Clone(all), func(m Message) bool { return !s.picks(m) })
	if len(d.picked) == len(all) {
		return d
	}
	b, _ := wire.Decode(l.Body) // unpack has found several letters in it
	b.Optional = wire.Optional{Died: wire.Nanos(all[0].Died)}
	picked, rest := wire.Bundle{Header: b.Header}, wire.Bundle{Header: b.Header}
	for i, record := range b.Records {
		if s.picks(all[i]) {
			picked.Records = append(picked.Records, record)
		} else {
			rest.Records = append(rest.Records, record)
		}
	}
	rest.Numbers = counter.Next(len(rest.Records))
	d.body, d.rest = picked.Encode(), rest.Encode()
	return d
}

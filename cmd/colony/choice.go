package main

import (
	"fmt"
	"maps"
	"slices"

	"github.com/colonymq/colony/internal/ops"
)

// choice holds the flags that select among dead letters.
type choice struct {
	ID     []nonEmpty `name:"id" sep:"none" placeholder:"ID" help:"Only the letter with this message ID; repeat for more."`
	Reason nonEmpty   `placeholder:"TEXT" help:"Only the letters whose reason contains this text."`

	found []string // of the IDs
}

func (c *choice) selection() ops.Selection {
	sel := ops.Selection{IDs: map[string]bool{}, Reason: string(c.Reason)}
	for _, id := range c.ID {
		sel.IDs[string(id)] = true
	}
	return sel
}

// note takes the outcome for one queue. It returns an error if another reader had some
// of the letters.
func (c *choice) note(q *ops.Queue, o ops.Outcome) error {
	if c.found = append(c.found, o.Found...); o.Missed == 0 {
		return nil
	}
	return fmt.Errorf("%s: another reader had %s", describe(q), count(o.Missed, "letter"))
}

// notFound returns an error that names the IDs that no outcome has had.
func (c *choice) notFound() error {
	ids := c.selection().IDs
	for _, id := range c.found {
		delete(ids, id)
	}
	switch {
	case len(ids) == 0:
		return nil
	case c.Reason != "":
		return fmt.Errorf("found no dead letter with that reason for --id %s", quoted(slices.Sorted(maps.Keys(ids))))
	}
	return fmt.Errorf("found no dead letter for --id %s", quoted(slices.Sorted(maps.Keys(ids))))
}

// progress returns a function that shows how many letters of a queue are done.
func (c *choice) progress(con *console, verb string, q *ops.Queue) func(done int) {
	return func(done int) {
		if len(c.ID) > 0 || c.Reason != "" {
			con.progressf("%s %d", verb, done)
		} else {
			con.progressf("%s %d of %d", verb, done, max(done, q.Total()))
		}
	}
}

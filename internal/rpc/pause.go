package rpc

import (
	"errors"
	"fmt"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
)

// ErrPaused means that an operator has paused a responder.
var ErrPaused = errors.New("paused")

// skipPaused ends the part of each paused responder in a call, and fails if that is all of them.
func (c *collector) skipPaused(v *roster.View) error {
	if c.openEnded() { // it can wait for the resume
		return nil
	}
	var err error
	for i := range c.peers {
		if p := &c.peers[i]; v.Paused(p.name, c.contentType) {
			err = fmt.Errorf("%s is %w", names.Describe(p.name, p.id), ErrPaused)
			c.fail(p, err, time.Now().UnixNano())
		}
	}
	if c.done {
		return err
	}
	return nil
}

package main

import (
	"context"
	"errors"
	"log"
	"slices"
	"time"

	"github.com/colonymq/colony"
)

// A pipeline starts, replaces and stops the instances: the job of an
// orchestrator, where each is a process.
type pipeline struct {
	config colony.Config // all but the name
	out    *log.Logger
	books  books

	front   *colony.Service
	running []*colony.Service // oldest first
}

func (p *pipeline) start(ctx context.Context) error {
	// Callers come after those they call, and so stop before them.
	for _, name := range []string{"support", "books", "mail", "prices", "orders", "orders", "orders", "front"} {
		if err := p.open(ctx, name); err != nil {
			return err
		}
	}
	p.front = p.running[len(p.running)-1]
	return nil
}

func (p *pipeline) open(ctx context.Context, name string) error {
	config := p.config
	config.Name = name
	s, err := colony.Open(ctx, config)
	if err != nil {
		return err
	}
	p.running = append(p.running, s)

	switch name {
	case "orders":
		return confirmOrders(s)
	case "prices":
		return quotePrices(s)
	case "mail":
		return sendMail(s, p.out)
	case "books":
		return keepBooks(s, &p.books)
	case "support":
		return readDeadLetters(s, p.out)
	}
	return s.Announce(orderPlaced)
}

// roll replaces each order replica in turn. Shutdown lets the orders that a
// replica has started finish, and hands the rest to the others.
func (p *pipeline) roll(ctx context.Context) error {
	for _, old := range slices.Clone(p.running) {
		if old.Name != "orders" {
			continue
		}
		p.running = slices.DeleteFunc(p.running, func(s *colony.Service) bool { return s == old })
		if err := errors.Join(old.Shutdown(context.WithoutCancel(ctx)), p.open(ctx, old.Name)); err != nil {
			return err
		}
	}
	return nil
}

// rollEvery rolls until ctx ends. With an interval of 0 it never does.
func (p *pipeline) rollEvery(ctx context.Context, interval time.Duration) {
	for ticks := time.Tick(interval); ctx.Err() == nil; {
		select {
		case <-ctx.Done():
		case <-ticks:
			if err := p.roll(ctx); err == nil {
				p.out.Print("replaced the order replicas")
			} else if ctx.Err() == nil {
				p.out.Print("replacing the order replicas: ", err)
			}
		}
	}
}

func (p *pipeline) stop() (err error) {
	for _, s := range slices.Backward(p.running) {
		err = errors.Join(err, s.Shutdown(context.Background()))
	}
	return err
}

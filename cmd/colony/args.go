package main

import (
	"errors"
	"fmt"

	"github.com/alecthomas/kong"

	"github.com/colonymq/colony/internal/ops"
)

var errNoType = errors.New("the content type is empty")

// verbatim is an argument's exact bytes. kong's strings lose what is not UTF-8.
type verbatim []byte

// Decode implements kong.MapperValue.
func (v *verbatim) Decode(ctx *kong.DecodeContext) error {
	token, err := ctx.Scan.PopValue("payload")
	*v = fmt.Append(nil, token.Value)
	return err
}

// target is the arguments of a command that changes one service's queues.
type target struct {
	Service string  `arg:"" help:"The service."`
	Type    *string `arg:"" optional:"" help:"One content type; without it, all."`
}

// check refuses an empty argument, such as a shell variable that is not set,
// which would otherwise select everything.
func (t *target) check() error {
	switch {
	case t.Service == "":
		return errors.New("the service name is empty")
	case t.Type != nil && *t.Type == "":
		return errNoType
	}
	return nil
}

func (t *target) filter() ops.Filter {
	f := ops.Filter{Service: t.Service}
	if t.Type != nil {
		f.ContentType = *t.Type
	}
	return f
}

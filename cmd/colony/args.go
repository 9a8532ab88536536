package main

import (
	"errors"
	"fmt"

	"github.com/alecthomas/kong"

	"github.com/colonymq/colony/internal/ops"
)

// nonEmpty is a name that cannot be given as "". A shell variable that is not set
// would otherwise select everything.
type nonEmpty string

// Decode implements kong.MapperValue.
func (n *nonEmpty) Decode(ctx *kong.DecodeContext) error {
	if err := ctx.Scan.PopValueInto("name", (*string)(n)); err != nil || *n != "" {
		return err
	}
	return errors.New("must not be empty")
}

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
	Service nonEmpty `arg:"" help:"The service."`
	Type    nonEmpty `arg:"" optional:"" help:"One content type; without it, all."`
}

func (t target) filter() ops.Filter {
	return ops.Filter{Service: string(t.Service), ContentType: string(t.Type)}
}

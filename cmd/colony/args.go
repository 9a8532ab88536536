package main

import (
	"errors"
	"fmt"
	"strings"
	"unicode"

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

// header collects the headers of a message. Each is written as for curl, "key: value" or
// "key;" for an empty one, or else as key=value.
type header map[string]string

// Decode implements kong.MapperValue. Its errors leave the text out, which may be a secret.
func (h *header) Decode(ctx *kong.DecodeContext) error {
	token, err := ctx.Scan.PopValue("header")
	if err != nil {
		return err
	}
	const blanks = " \t\r\n"
	text := strings.Trim(fmt.Sprint(token.Value), blanks)
	at := strings.IndexAny(text, ":=")
	if at < 0 && strings.HasSuffix(text, ";") {
		at = len(text) - 1
	}
	if at < 0 {
		return errors.New("write a header as 'KEY: VALUE' or KEY=VALUE")
	}
	key, value := strings.Trim(text[:at], blanks), strings.Trim(text[at+1:], blanks)
	switch _, repeated := (*h)[key]; {
	case key == "":
		return errors.New("the key is empty")
	case strings.ContainsFunc(key, func(r rune) bool { return unicode.IsSpace(r) || !unicode.IsGraphic(r) }):
		return errors.New("a key cannot have spaces or invisible characters; write a header as 'KEY: VALUE'")
	case repeated:
		return fmt.Errorf("the key %q is given twice, and a message has one value for each", key)
	case *h == nil:
		*h = header{}
	}
	(*h)[key] = value
	return nil
}

// target is the arguments of a command that changes one service's queues.
type target struct {
	Service nonEmpty `arg:"" help:"The service."`
	Type    nonEmpty `arg:"" optional:"" help:"One content type; without it, all."`
}

func (t target) filter() ops.Filter {
	return ops.Filter{Service: string(t.Service), ContentType: string(t.Type)}
}

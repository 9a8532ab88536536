package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/colonymq/colony/internal/gateway"
	"github.com/colonymq/colony/internal/ops"
)

// line makes text inert and keeps it to one line: control characters, the marks
// that turn text around and bytes that are not UTF-8 become Go's escapes.
func line(text string) string { return escape(text, "", goEscape) }

// block is [line] for text that may keep its newlines and tabs.
func block(text string) string { return escape(text, "\n\t", goEscape) }

// inertJSON also escapes what encoding/json lets through, such as U+009B.
func inertJSON(text string) string {
	return escape(text, "\n", func(char string) (escaped string) {
		for _, unit := range utf16.Encode([]rune(char)) {
			escaped += fmt.Sprintf(`\u%04x`, unit)
		}
		return escaped
	})
}

func goEscape(char string) string { return strings.Trim(strconv.QuoteToASCII(char), `"`) }

// escape replaces each character that is neither graphic nor in keep.
func escape(text, keep string, replace func(char string) string) string {
	var b strings.Builder
	done := 0
	for i, r := range text {
		if ' ' <= r && r <= '~' {
			continue
		}
		_, size := utf8.DecodeRuneInString(text[i:])
		if invalid := r == utf8.RuneError && size == 1; invalid || !strconv.IsGraphic(r) && !strings.ContainsRune(keep, r) {
			b.WriteString(text[done:i])
			b.WriteString(replace(text[i : i+size]))
			done = i + size
		}
	}
	if done == 0 {
		return text
	}
	return b.String() + text[done:]
}

// count returns "1 thing" or "n things".
func count(n int, thing string) string {
	if n != 1 {
		thing += "s"
	}
	return strconv.Itoa(n) + " " + thing
}

// quoted returns a list of quoted names.
func quoted(names []string) string {
	all := make([]string, len(names))
	for i, name := range names {
		all[i] = strconv.Quote(name)
	}
	return list(all)
}

// sender names an instance.
func sender(name, id string) string {
	if name == "" {
		return "(plain NSQ)"
	}
	return line(name + "/" + id)
}

// headers returns " key=value" for each key, in order.
func headers(header map[string]string) string {
	var b strings.Builder
	for _, key := range slices.Sorted(maps.Keys(header)) {
		fmt.Fprintf(&b, " %s=%q", line(key), header[key])
	}
	return b.String()
}

// A record is the JSON form of an event, request, response or dead letter.
type record struct {
	Service     string            `json:"service,omitempty"`
	ContentType string            `json:"content_type,omitempty"`
	Topic       string            `json:"nsq_topic,omitempty"`
	MessageID   string            `json:"message_id,omitempty"`
	Time        time.Time         `json:"time,omitzero"`
	FromName    string            `json:"from_name,omitempty"`
	FromID      string            `json:"from_id,omitempty"`
	Request     bool              `json:"request,omitempty"`
	Attempt     int               `json:"attempt,omitempty"`
	Header      map[string]string `json:"header,omitempty"`
	gateway.Payload
	Died      time.Time `json:"died,omitzero"`
	Reason    string    `json:"reason,omitempty"`
	Attempts  int       `json:"attempts,omitempty"`
	CacheHit  bool      `json:"cache_hit,omitempty"`
	ElapsedMS float64   `json:"elapsed_ms,omitempty"`
	Error     string    `json:"error,omitempty"`
	ErrorCode string    `json:"error_code,omitempty"`
}

func newRecord(contentType string, m ops.Message) record {
	r := record{
		ContentType: contentType, MessageID: m.ID, Time: m.Time, FromName: m.FromName, FromID: m.FromID,
		Request: m.Request, Header: m.Header, Payload: gateway.PayloadOf(m.Payload), Reason: m.Reason, Attempts: m.Attempts,
	}
	if m.Err != nil {
		r.Error = m.Err.Error()
	}
	return r
}

// summary describes a message on one line, with the payload last.
func summary(m ops.Message) string {
	kind := "event"
	switch {
	case m.Err != nil:
		kind = "unreadable (" + m.Err.Error() + ")"
	case m.Request:
		kind = "request"
	}
	return fmt.Sprintf("%s from %s%s: %s", kind, sender(m.FromName, m.FromID), headers(m.Header), line(string(m.Payload)))
}

// subject names a queue's content type or, failing that, its topic.
func subject(q *ops.Queue) string { return cmp.Or(q.ContentType, "(NSQ topic "+q.Topic+")") }

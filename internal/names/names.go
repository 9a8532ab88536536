// Package names turns content types, services and instances into the names of
// NSQ topics and channels.
//
// A name that colony makes up has a readable part, the mark ".colony-" and 16
// hex digits: a hash of what it stands for, or an instance's token. Users'
// text that contains the mark never keeps its name, so nothing collides.
package names

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/nsqio/go-nsq"
)

const (
	mark      = ".colony-"
	ephemeral = "#ephemeral"
	standIn   = ".transient" // as long as "#ephemeral", so that it always fits
	twinKind  = ".standby"
	maxLength = 64

	deadPrefix = "colony:dead-letters:"

	// DeadChannel is the one channel on which dead letters wait.
	DeadChannel = "dead-letters"
)

var (
	unreadable = regexp.MustCompile(`[^.a-zA-Z0-9_-]+`)
	transient  = regexp.MustCompile(`\.colony-([0-9a-f]{16})(#ephemeral|\.transient)$`)
)

// A Space is a namespace. The empty one leaves valid NSQ names as they are.
type Space string

// Topic returns the topic of a content type.
func (s Space) Topic(contentType string) string {
	if service, original, ok := ParseDeadLetters(contentType); ok {
		return s.derive("dead", "", original, service)
	}
	if s == "" && keepsName(contentType) {
		return contentType
	}
	return s.derive("", "", contentType)
}

// Private returns the topic on which one service alone receives a content
// type: its retries, its hand-backs and what is addressed to it by name.
func (s Space) Private(service, contentType string) string {
	if IsDeadLetters(contentType) {
		// All readers share dead letters, so these go back where they were.
		return s.Topic(contentType)
	}
	return s.derive("private", "", contentType, service)
}

// Twin returns the topic that holds the standby copies of a durable topic's messages.
func Twin(topic string) string {
	label, _, _ := strings.Cut(topic, mark)
	hash := sha256.Sum256([]byte(topic))
	return join(readable(label, maxLength-len(twinKind)-len(mark)-16)+twinKind, binary.BigEndian.Uint64(hash[:]), "")
}

// MayBeTwin reports whether a topic is named like a [Twin].
func MayBeTwin(topic string) bool { return strings.Contains(topic, twinKind+mark) }

// Roster returns the topic on which instances introduce themselves.
func (s Space) Roster() string { return s.derive("roster", ephemeral) }

// Cache returns the topic on which a service's replicas share their cache.
func (s Space) Cache(service string) string { return s.derive("cache", ephemeral, service) }

// Inbox returns the topic of an instance's responses and direct messages.
func Inbox(token uint64) string { return join("inbox", token, ephemeral) }

// IsInbox reports whether a topic is an [Inbox].
func IsInbox(topic string) bool {
	rest, ok := strings.CutPrefix(topic, "inbox"+mark)
	return ok && len(rest) > 16 && (rest[16:] == ephemeral || rest[16:] == standIn)
}

// Shared returns the durable channel that a service's replicas share on the
// topics of a content type.
func Shared(service, contentType string) string {
	switch {
	case IsDeadLetters(contentType):
		return DeadChannel
	case keepsName(service) && !strings.HasSuffix(service, ephemeral):
		return service
	}
	return Space("").derive("", "", service)
}

// Own returns an ephemeral channel of one instance. The label is for operators.
func Own(label string, token uint64) string {
	return join(readable(label, maxLength-len(mark)-16-len(ephemeral)), token, ephemeral)
}

// Owner returns the token in a name made by [Own] or [Inbox].
func Owner(name string) (token uint64, ok bool) {
	match := transient.FindStringSubmatch(name)
	if match == nil {
		return 0, false
	}
	token, err := strconv.ParseUint(match[1], 16, 64)
	return token, err == nil
}

// IsTransient reports whether colony made the name for something that is of
// no use once its clients are gone.
func IsTransient(name string) bool { return transient.MatchString(name) }

// IsDurable reports whether a topic or channel outlives its clients.
func IsDurable(name string) bool { return !strings.HasSuffix(name, ephemeral) && !IsTransient(name) }

// StandIn returns the disk-backed name that replaces one of colony's ephemeral
// names on an nsqd with too small a memory queue. Other names are unchanged.
func StandIn(name string) string {
	if base, ok := strings.CutSuffix(name, ephemeral); ok && strings.Contains(base, mark) {
		return base + standIn
	}
	return name
}

// DeadLetters returns the content type of a service's dead letters.
func DeadLetters(service, contentType string) string {
	return deadPrefix + strconv.Quote(service) + ":" + contentType
}

// ParseDeadLetters is the inverse of [DeadLetters].
func ParseDeadLetters(deadType string) (service, contentType string, ok bool) {
	rest, ok := strings.CutPrefix(deadType, deadPrefix)
	if !ok {
		return "", "", false
	}
	quoted, _ := strconv.QuotedPrefix(rest) // on an error the comparison below fails
	service, _ = strconv.Unquote(quoted)
	contentType = strings.TrimPrefix(rest, quoted+":")
	return service, contentType, DeadLetters(service, contentType) == deadType
}

// IsDeadLetters reports whether [DeadLetters] made the content type.
func IsDeadLetters(contentType string) bool {
	_, _, ok := ParseDeadLetters(contentType)
	return ok
}

func keepsName(text string) bool {
	return nsq.IsValidTopicName(text) && !strings.Contains(text, mark)
}

// derive returns "namespace.part.part.kind.colony-HASH" plus the suffix. The
// parts are shortened to fit; the kind never is.
func (s Space) derive(kind, suffix string, parts ...string) string {
	parts = append([]string{string(s)}, parts...)
	hash := sha256.New()
	for _, part := range append([]string{kind}, parts...) {
		hash.Write(fmt.Appendf(nil, "%d:%s", len(part), part))
	}
	if kind != "" {
		kind = "." + kind
	}
	label := readable(strings.Join(parts, "."), maxLength-len(kind)-len(mark)-16-len(suffix))
	return join(strings.TrimPrefix(label+kind, "."), binary.BigEndian.Uint64(hash.Sum(nil)), suffix)
}

func readable(text string, room int) string {
	text = strings.TrimLeft(unreadable.ReplaceAllString(text, "_"), ".")
	return text[:min(len(text), room)]
}

func join(label string, id uint64, suffix string) string {
	digits := hex.AppendEncode(make([]byte, 0, 16), binary.BigEndian.AppendUint64(make([]byte, 0, 8), id))
	return label + mark + string(digits) + suffix
}

package names

import (
	"slices"
	"strings"
)

// A Meaning is what a topic stands for.
type Meaning struct {
	ContentType string
	Service     string // empty for the content type's own topic
	Dead        bool   // it holds the service's dead letters, and is not its private topic
	Twin        bool   // it holds the standby copies of the topic that the other fields describe
}

// Explain is the inverse of [Space.Topic], [Space.Private] and [Twin]. A hash cannot
// be undone, so it tries the given content types and services, and whatever the
// readable part suggests. An answer is certain, since its hash matches.
func (s Space) Explain(topic string, types, services []string) (Meaning, bool) {
	label, _, derived := strings.Cut(topic, mark)
	if !derived {
		return Meaning{ContentType: topic}, s == ""
	}
	text := strings.TrimPrefix(label, s.prefix())
	for _, contentType := range append(spellings(text), types...) {
		if s.mayStart(label, contentType) && s.Topic(contentType) == topic {
			return Meaning{ContentType: contentType}, true
		}
	}

	for _, kind := range []string{"private", "dead"} {
		text, ok := strings.CutSuffix(text, "."+kind)
		if !ok {
			continue
		}
		types, services = slices.Concat(types, spellings(text)), slices.Clone(services)
		for _, dot := range dots(text) {
			types, services = append(types, spellings(text[:dot])...), append(services, spellings(text[dot+1:])...)
		}
		for _, contentType := range types {
			if !s.mayStart(strings.TrimSuffix(label, "."+kind), contentType) {
				continue
			}
			for _, service := range services {
				if s.derive(kind, "", contentType, service) == topic {
					return Meaning{ContentType: contentType, Service: service, Dead: kind == "dead"}, true
				}
			}
		}
	}
	if label, ok := strings.CutSuffix(label, twinKind); ok {
		return s.explainTwin(topic, label, types, services)
	}
	return Meaning{}, false
}

// explainTwin is Explain for a twin. Its label is the start of its original's, and so
// may end anywhere in the service or the kind.
func (s Space) explainTwin(twin, label string, types, services []string) (Meaning, bool) {
	text := strings.TrimPrefix(label, s.prefix())
	types, services = slices.Clone(types), slices.Clone(services)
	for _, end := range append(dots(text), len(text)) {
		types = append(types, spellings(text[:end])...)
		for _, dot := range dots(text[:end]) {
			services = append(services, spellings(text[dot+1:end])...)
		}
	}
	for _, contentType := range types {
		if !s.mayStart(label, contentType) {
			continue
		}
		if Twin(s.Topic(contentType)) == twin {
			return Meaning{ContentType: contentType, Twin: true}, true
		}
		for _, service := range services {
			for _, kind := range []string{"private", "dead"} {
				if Twin(s.derive(kind, "", contentType, service)) == twin {
					return Meaning{ContentType: contentType, Service: service, Dead: kind == "dead", Twin: true}, true
				}
			}
		}
	}
	return Meaning{}, false
}

// MayOwn reports whether a topic that s cannot explain may yet be its own: it
// starts as those of s do, and no other namespace explains it.
func (s Space) MayOwn(topic string, types, services []string) bool {
	label, _, derived := strings.Cut(topic, mark)
	if !derived || !s.mayStart(label, "") {
		return false
	}
	return !slices.ContainsFunc(append(dots(label), 0), func(dot int) bool {
		_, ok := Space(label[:dot]).Explain(topic, types, services)
		return ok
	})
}

// MayBeDead reports whether a topic is named like one of dead letters.
func MayBeDead(topic string) bool { return strings.Contains(topic, ".dead"+mark) }

// ServiceOf is the inverse of [Shared], found in the manner of [Space.Explain].
func ServiceOf(channel string, services []string) (string, bool) {
	label, _, _ := strings.Cut(channel, mark)
	for _, service := range append(spellings(label), services...) {
		if Shared(service, "") == channel {
			return service, true
		}
	}
	return "", false
}

// prefix is how the derived names of the namespace start.
func (s Space) prefix() string { return readable(string(s)+".", maxLength) }

// mayStart reports whether a label, which may have been cut short, can start
// with the namespace and then the text.
func (s Space) mayStart(label, text string) bool {
	return strings.HasPrefix(label, readable(string(s)+"."+text, len(label)))
}

// spellings guesses at the texts that [readable] turns into the given one.
func spellings(text string) []string {
	return slices.Compact([]string{
		text,
		strings.Replace(text, "_", "/", 1),
		strings.ReplaceAll(text, "_", "/"),
		strings.ReplaceAll(text, "_", " "),
		strings.ReplaceAll(text, "_", ":"),
	})
}

func dots(text string) (indexes []int) {
	for i, c := range text {
		if c == '.' {
			indexes = append(indexes, i)
		}
	}
	return indexes
}

package colony

import (
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/colonymq/colony/internal/names"
)

// labels makes the names that each message carries.
type labels struct {
	space    names.Space
	inbox    string
	idPrefix string
	topics   sync.Map // content type → a pair of it and its topic
	cached   atomic.Int64
	recent   atomic.Pointer[[2]string] // one entry of topics
	blocks   atomic.Uint64
	block    atomic.Pointer[idBlock]
}

// An idBlock is a run of message IDs that share one allocation.
type idBlock struct {
	text  string // one ID for each of idDigits
	taken atomic.Int64
}

const idDigits = "0123456789abcdefghijklmnopqrstuv"

func (l *labels) init(space names.Space, token uint64) {
	l.space, l.inbox, l.idPrefix = space, names.Inbox(token), strconv.FormatUint(token, len(idDigits))+"-"
}

func (l *labels) newID() string {
	for {
		if b := l.block.Load(); b != nil {
			if i, width := int(b.taken.Add(1)), len(b.text)/len(idDigits); i <= len(idDigits) {
				return b.text[(i-1)*width : i*width]
			}
		}
		stem := l.idPrefix + strconv.FormatUint(l.blocks.Add(1), len(idDigits))
		var text strings.Builder
		text.Grow((len(stem) + 1) * len(idDigits))
		for _, digit := range []byte(idDigits) {
			text.WriteString(stem)
			text.WriteByte(digit)
		}
		l.block.Store(&idBlock{text: text.String()})
	}
}

func (l *labels) topic(contentType string) string {
	if pair := l.recent.Load(); pair != nil && pair[0] == contentType {
		return pair[1]
	}
	if pair, ok := l.topics.Load(contentType); ok {
		l.recent.Store(pair.(*[2]string))
		return pair.(*[2]string)[1]
	}
	if contentType == "" {
		return ""
	}
	if l.cached.Add(1)%4096 == 0 {
		l.topics.Clear() // a program may make up content types without end
	}
	topic := l.space.Topic(contentType)
	l.topics.Store(contentType, &[2]string{contentType, topic})
	return topic
}

package names

import (
	"crypto/sha256"
	"fmt"
	"strconv"
	"strings"
)

// pausesKind is unlike the end of any content type, since only the name tells its topics apart.
const pausesKind = "colony-pauses"

// WholeService is the [PauseKey] that stands for all content types.
const WholeService = "all"

// Pauses returns the empty topic whose channels record what a service has had paused.
func (s Space) Pauses(service string) string { return s.derive(pausesKind, "", service) }

// IsPauses reports whether a topic is named like one of [Space.Pauses].
func IsPauses(topic string) bool { return strings.Contains(topic, pausesKind+mark) }

// PauseKey returns what stands for a content type in the name of a [PauseMarker].
func PauseKey(contentType string) string {
	hash := sha256.Sum256([]byte(contentType))
	return fmt.Sprintf("%s-%x", readable(contentType, 24), hash[:8])
}

// PauseMarker returns the channel that records an epoch.
func PauseMarker(key string, epoch uint64) string { return key + "." + strconv.FormatUint(epoch, 10) }

// ParsePauseMarker is the inverse of [PauseMarker].
func ParsePauseMarker(channel string) (key string, epoch uint64, ok bool) {
	dot := strings.LastIndexByte(channel, '.')
	epoch, err := strconv.ParseUint(channel[dot+1:], 10, 62)
	key = channel[:max(dot, 0)]
	return key, epoch, err == nil && PauseMarker(key, epoch) == channel
}

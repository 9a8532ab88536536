package names

import (
	"fmt"
	"sync"
	"sync/atomic"
)

// An Instance identifies one run of one replica of a service.
type Instance struct {
	Space    Space
	Token    uint64 // random; it tells this run from any other with the same name and ID
	Name, ID string
}

// Describe names an instance, or a whole service if id is empty, for an error.
func Describe(name, id string) string {
	if id == "" {
		return fmt.Sprintf("service %q", name)
	}
	return fmt.Sprintf("instance %q of %q", id, name)
}

// maxCachedTopics bounds a TopicCache, since a program may make up content
// types without end.
const maxCachedTopics = 4096

// A TopicCache remembers the results of [Space.Topic], which is too slow to run
// for each message.
type TopicCache struct {
	Space Space

	topics sync.Map // content type → topic
	added  atomic.Int64
}

// Topic returns the topic of a content type, or "" if that is empty.
func (c *TopicCache) Topic(contentType string) string {
	if topic, ok := c.topics.Load(contentType); ok {
		return topic.(string)
	}
	if contentType == "" {
		return ""
	}
	if c.added.Add(1)%maxCachedTopics == 0 {
		c.topics.Clear()
	}
	topic := c.Space.Topic(contentType)
	c.topics.Store(contentType, topic)
	return topic
}

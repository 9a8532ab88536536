package main

import (
	"context"
	"encoding/json"
	"slices"

	"github.com/colonymq/colony"
)

// front is the service that calls the replicas.
type front struct{ *colony.Service }

// A pattern is one way to reach the replicas, and those that answered.
type pattern struct {
	Name, Reaches string
	Instances     []string

	request colony.Message
}

// patterns tries each of the four. The handler decides between unicast and
// multicast, and an address narrows either to one instance.
func (f front) patterns(ctx context.Context) ([]pattern, error) {
	patterns := []pattern{
		{Name: "unicast", Reaches: "any one replica", request: message(anyone, "")},
		{Name: "direct unicast", Reaches: "only replica-2", request: message(anyone, "replica-2")},
		{Name: "multicast", Reaches: "every replica", request: message(everyone, "")},
		{Name: "direct multicast", Reaches: "only replica-3", request: message(everyone, "replica-3")},
	}
	for i := range patterns {
		p := &patterns[i]
		for response, err := range f.Gather(ctx, p.request) {
			if err != nil {
				return nil, err
			}
			p.Instances = append(p.Instances, response.FromID)
		}
		slices.Sort(p.Instances)
	}
	return patterns, nil
}

// cache has an instance store or load an entry.
func (f front) cache(ctx context.Context, contentType, instance string, e entry) (result entry, err error) {
	m := message(contentType, instance)
	if m.Payload, err = json.Marshal(e); err != nil {
		return result, err
	}
	response, err := f.Call(ctx, m)
	if err != nil {
		return result, err
	}
	err = json.Unmarshal(response.Payload, &result)
	return result, err
}

// message is for one instance or, if that is empty, for whoever handles it.
func message(contentType, instance string) colony.Message {
	m := colony.Message{ContentType: contentType}
	if instance != "" {
		m.ToName, m.ToID = service, instance
	}
	return m
}

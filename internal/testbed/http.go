package testbed

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"slices"

	"github.com/stretchr/testify/require"
)

// TopicStats is a topic in nsqd's /stats. Its counts, like those of its
// channels, are of NSQ messages.
type TopicStats struct {
	Name     string         `json:"topic_name"`
	Depth    int            `json:"depth"`
	Messages int            `json:"message_count"`
	Paused   bool           `json:"paused"`
	Channels []ChannelStats `json:"channels"`
}

// ChannelStats is a channel in nsqd's /stats.
type ChannelStats struct {
	Name     string `json:"channel_name"`
	Depth    int    `json:"depth"`
	InFlight int    `json:"in_flight_count"`
	Deferred int    `json:"deferred_count"`
	Messages int    `json:"message_count"`
	Requeued int    `json:"requeue_count"`
	TimedOut int    `json:"timeout_count"`
	Clients  int    `json:"client_count"`
	Paused   bool   `json:"paused"`
}

// Stats returns the topics of the nsqd at an HTTP address, sorted by name. Like
// the other helpers it speaks plain HTTP, which --tls-required=tcp-https leaves
// open and --tls-required=true does not.
func Stats(t require.TestingT, nsqd string) []TopicStats {
	var stats struct{ Topics []TopicStats }
	getJSON(t, nsqd, "/stats?format=json&include_mem=false", &stats)
	return stats.Topics
}

// Topics returns the sorted channels of each topic on the nsqd at an HTTP address.
func Topics(t require.TestingT, nsqd string) map[string][]string {
	topics := map[string][]string{}
	for _, topic := range Stats(t, nsqd) {
		var channels []string
		for _, channel := range topic.Channels {
			channels = append(channels, channel.Name)
		}
		topics[topic.Name] = channels
	}
	return topics
}

// LookupdTopics is [Topics] for the nsqlookupd at an HTTP address.
func LookupdTopics(t require.TestingT, lookupd string) map[string][]string {
	var list struct{ Topics []string }
	getJSON(t, lookupd, "/topics", &list)
	topics := map[string][]string{}
	for _, topic := range list.Topics {
		var list struct{ Channels []string }
		getJSON(t, lookupd, "/channels?topic="+url.QueryEscape(topic), &list)
		topics[topic] = slices.Sorted(slices.Values(list.Channels))
	}
	return topics
}

// Pub publishes a plain NSQ message through the nsqd at an HTTP address.
func Pub(t require.TestingT, nsqd, topic string, body []byte) {
	request(t, http.MethodPost, nsqd, "/pub?topic="+url.QueryEscape(topic), body)
}

// CreateChannel creates a channel, and its topic, on the nsqd at an HTTP address.
func CreateChannel(t require.TestingT, nsqd, topic, channel string) {
	query := url.Values{"topic": {topic}, "channel": {channel}}.Encode()
	request(t, http.MethodPost, nsqd, "/topic/create?"+query, nil)
	request(t, http.MethodPost, nsqd, "/channel/create?"+query, nil)
}

func getJSON(t require.TestingT, addr, path string, v any) {
	require.NoError(t, json.Unmarshal(request(t, http.MethodGet, addr, path, nil), v), "GET %s%s", addr, path)
}

func request(t require.TestingT, method, addr, path string, body []byte) []byte {
	req, err := http.NewRequest(method, "http://"+addr+path, bytes.NewReader(body))
	require.NoError(t, err)
	// An idle connection would show up in leak checks, and go stale at a restart.
	client := http.Client{Timeout: waitLimit, Transport: &http.Transport{DisableKeepAlives: true}}
	resp, err := client.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	require.Equal(t, http.StatusOK, resp.StatusCode, "%s %s: %s", method, req.URL, answer)
	return answer
}

package broker

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAddressesAreReadAsPeopleWriteThem(t *testing.T) {
	local := address{host: "127.0.0.1", port: "4000"}
	for text, want := range map[string][]address{
		"":                       nil,
		"127.0.0.1:4000":         {local},
		"http://127.0.0.1:4000/": {local},
		" :4000\n":               {local},
		"0.0.0.0:4000":           {local},
		"0.0.0.0/4000":           {local},
		"[::]:4000":              {local},
		"[::1]:4000":             {{host: "::1", port: "4000"}},
		"https://nsq":            {{host: "nsq", port: "443", secure: true}},
		"a:1, b":                 {{host: "a", port: "1"}, {host: "b", port: "4161"}},
	} {
		got, err := parseAddresses([]string{text}, "4161")
		assert.NoError(t, err, text)
		assert.Equal(t, want, got, text)
	}
}

func TestABadAddressIsNamedWithItsFault(t *testing.T) {
	for text, want := range map[string]string{
		"4161":           "no host",
		"nsq:0":          "not a port",
		"nsq:65536":      "not a port",
		"nsq:http":       "invalid port",
		"nsq:4161/nodes": "has a path",
		"tcp://nsq:4160": "not an HTTP address",
	} {
		_, err := parseAddresses([]string{text}, "4161")
		assert.ErrorContains(t, err, text)
		assert.ErrorContains(t, err, want)
	}
}

func TestAPasswordInAnAddressIsNotRepeated(t *testing.T) {
	for _, text := range []string{"http://user:hunter2@nsq:4161", "user:hunter2,x@nsq", "user:hunter2 x@nsq"} {
		_, err := parseAddresses([]string{text}, "4161")
		if assert.Error(t, err) {
			assert.NotContains(t, err.Error(), "hunter2")
		}
	}
}

package main

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/colonytest"
)

func TestItPrintsThePatternsAndTheCache(t *testing.T) {
	t.Parallel()
	var out strings.Builder
	require.NoError(t, run(t.Context(), &out, colonytest.NewCluster(t).Lookupd(), ""))
	assert.Regexp(t, `^unicast           answered by replica-[123]
direct unicast    answered by replica-2
multicast         answered by replica-1, replica-2, replica-3
direct multicast  answered by replica-3
cache-store       at replica-1: "queen" = "Beatrice"
cache-load        at replica-3: "queen" = "Beatrice"
cache-load        at replica-2: "king" is a miss
$`, out.String())
}

func TestRefreshingHomeShowsEveryReplica(t *testing.T) {
	t.Parallel()
	get := serve(t)
	unicast := regexp.MustCompile(`<td>unicast<td>[^<]*<td><code class="id">(replica-\d)</code>\n`)
	seen := map[string]bool{}
	for i := 0; i < 200 && len(seen) < 3; i++ {
		match := unicast.FindStringSubmatch(get("/home", http.StatusOK))
		require.NotNil(t, match)
		seen[match[1]] = true
	}
	assert.Len(t, seen, 3)
}

func TestAStoredValueLoadsAsText(t *testing.T) {
	t.Parallel()
	get := serve(t)
	query := url.Values{"key": {`"><i>k`}, "value": {"<b>bold</b>"}}.Encode()
	assert.Contains(t, get("/cache-load?"+query, http.StatusOK), "Found<td>no")

	for _, path := range []string{"/cache-store?", "/cache-load?"} {
		page := get(path+query, http.StatusOK)
		assert.Contains(t, page, "Found<td>yes")
		assert.Contains(t, page, "&lt;b&gt;bold&lt;/b&gt;")
		assert.NotContains(t, page, "<i>")
		assert.Regexp(t, `Instance<td><code class="id">replica-\d`, page)
	}

	get("/cache-store?key=empty&value=", http.StatusOK)
	assert.Contains(t, get("/cache-load?key=empty", http.StatusOK), "Found<td>yes")
}

func TestABadParameterIsNamed(t *testing.T) {
	t.Parallel()
	get := serve(t)
	assert.Contains(t, get("/cache-store?value=v", http.StatusBadRequest), `"key" is missing`)
	assert.Contains(t, get("/cache-store?key=k", http.StatusBadRequest), `"value" is missing`)
	assert.Contains(t, get("/cache-load", http.StatusBadRequest), `"key" is missing`)
	assert.Contains(t, get("/cache-load?key=%ff", http.StatusBadRequest), `"key" is not UTF-8`)
}

// serve runs the program with -http, and returns a function that fetches a page.
func serve(t *testing.T) (get func(path string, status int) string) {
	lookupd := colonytest.NewCluster(t).Lookupd()
	printed, out := io.Pipe()
	done := make(chan error, 1)
	go func(ctx context.Context) {
		err := run(ctx, out, lookupd, ":0")
		out.CloseWithError(err)
		done <- err
	}(t.Context())
	t.Cleanup(func() { assert.NoError(t, <-done) })

	line, err := bufio.NewReader(printed).ReadString('\n')
	require.NoError(t, err)
	base := regexp.MustCompile(`http://127\.0\.0\.1:\d+`).FindString(line)
	require.NotEmpty(t, base, "not on loopback: %s", line)

	return func(path string, status int) string {
		response, err := http.Get(base + path)
		require.NoError(t, err)
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		require.Equal(t, status, response.StatusCode, "%s: %s", path, body)
		return string(body)
	}
}

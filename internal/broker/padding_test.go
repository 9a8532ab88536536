package broker

import (
	"bufio"
	"bytes"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/nsqio/go-nsq"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/wire"
)

// A bufferedInbox is the connection of an inbox to a model of nsqd, whose timer never
// fires. A read that would have to wait for that fails.
type bufferedInbox struct {
	*conn
	nsqd *bufio.Writer
}

func newBufferedInbox() bufferedInbox {
	socket := new(bytes.Buffer)
	c := &conn{r: bufio.NewReader(socket), buffer: inboxBuffer, maxFrame: 1 << 20, opened: time.Now(), readTimeout: time.Hour}
	return bufferedInbox{c, bufio.NewWriterSize(socket, inboxBuffer)}
}

// send writes a message in the three steps that nsqd takes.
func (in bufferedInbox) send(body []byte) {
	message := append(make([]byte, frameHeader-8), body...)
	size := len(message) + 4
	_, _ = in.nsqd.Write([]byte{0, byte(size >> 16), byte(size >> 8), byte(size)})
	_, _ = in.nsqd.Write([]byte{0, 0, 0, byte(nsq.FrameTypeMessage)})
	_, _ = in.nsqd.Write(message)
}

func (in bufferedInbox) receive(t *testing.T) (body []byte) {
	_, data, err := in.read()
	require.NoError(t, err)
	return data[frameHeader-8:]
}

func TestNoBundleWaitsInTheOutputBufferOfAnInbox(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	in, flushes := newBufferedInbox(), 0
	for i := range 20_000 {
		longest := 800 // runs of short bundles are what makes bytes pile up
		if i%1000 > 800 {
			longest = 2500
		}
		record := bytes.Repeat([]byte{byte(i) | 1}, 1+random.IntN(longest))
		body := wire.Bundle{Records: [][]byte{record}}.Encode()
		in.send(wire.Pad(nil, body, paddedSize(len(body), inboxBuffer)))

		got, err := wire.Decode(in.receive(t))
		require.NoError(t, err)
		require.Equal(t, [][]byte{record}, got.Records)
		if in.leftover.flush {
			in.leftover.flush, flushes = false, flushes+1
			in.send(flushBody())
			in.receive(t)
		}
	}
	require.InDelta(t, 300, flushes, 200, "flushes are needed, and rare")
}

func TestAnUnpaddedMessageOfTheShortSizeIsReadWhole(t *testing.T) {
	bundle := func(n int) []byte { return wire.Bundle{Records: [][]byte{bytes.Repeat([]byte("x"), n)}}.Encode() }
	overhead := len(bundle(500)) - 500
	for _, body := range [][]byte{bytes.Repeat([]byte("x"), shortBody), bundle(shortBody - overhead)} {
		in := newBufferedInbox()
		in.send(body)
		in.send(body)
		require.NoError(t, in.nsqd.Flush())
		require.Equal(t, body, in.receive(t))
		require.Equal(t, body, in.receive(t))
	}
}

package rpc

import "sync/atomic"

// maxBuffered bounds the capacity of the channel that Read makes.
const maxBuffered = 16

// Read runs read on a goroutine of its own, with a channel of the stream's
// responses as convert returns them. The channel closes at the end of the
// stream, and the stream is closed when read returns.
func Read[M any](st *Stream, convert func(Response) M, read func(<-chan M)) {
	f := &forwarder[M]{stream: st, convert: convert}
	f.users.Store(2)
	st.mu.Lock()
	f.responses = make(chan M, min(max(len(st.peers), 1), maxBuffered))
	st.forward = f.forward
	st.unlock()
	f.forward()
	st.endpoint.readers.Go(func() {
		defer f.stop()
		read(f.responses)
	})
}

// A forwarder moves responses from a stream to a channel. The channel has room
// for one response from each responder, and the forwarder needs a goroutine
// only while the reader is further behind than that.
type forwarder[M any] struct {
	stream    *Stream
	convert   func(Response) M
	responses chan M
	users     atomic.Int32 // the reader and the channel; the stream is closed after both

	// The stream's lock guards these.
	active  bool          // some goroutine is moving responses, or has closed the channel
	stopped chan struct{} // made when a goroutine must wait, and closed when the reader returns
}

// forward moves what it can without waiting.
func (f *forwarder[M]) forward() {
	f.stream.mu.Lock()
	active := f.active
	f.active = true
	f.stream.unlock()
	if !active {
		f.move(nil)
	}
}

// move passes responses on until none is unread. If stopped is nil it must not
// wait, and leaves the rest to a goroutine when the channel is full.
func (f *forwarder[M]) move(stopped <-chan struct{}) {
	for st := f.stream; ; {
		var r Response
		st.mu.Lock()
		if stopped == nil && st.head < len(st.unread) && len(f.responses) == cap(f.responses) {
			if f.stopped == nil {
				f.stopped = make(chan struct{})
			}
			stopped := f.stopped
			st.unlock()
			st.endpoint.readers.Go(func() { f.move(stopped) })
			return
		}
		found := st.pop(&r)
		done := st.done
		f.active, st.forwarding = found || done, found
		st.unlock()
		if !found {
			if done {
				close(f.responses)
				f.release()
			}
			return
		}
		f.send(f.convert(r), stopped)
	}
}

func (f *forwarder[M]) send(m M, stopped <-chan struct{}) {
	if stopped == nil {
		f.responses <- m // move has seen room for it
		return
	}
	select {
	case f.responses <- m:
	case <-stopped:
	case <-f.stream.endpoint.closed.Done():
		f.discard()
	}
}

// discard ends the stream without its unread responses.
func (f *forwarder[M]) discard() (stopped chan struct{}) {
	f.stream.mu.Lock()
	defer f.stream.unlock()
	f.stream.discard()
	return f.stopped
}

// stop closes the channel and the stream, once the reader has returned.
func (f *forwarder[M]) stop() {
	if stopped := f.discard(); stopped != nil {
		close(stopped)
	}
	f.forward()
	f.release()
}

func (f *forwarder[M]) release() {
	if f.users.Add(-1) == 0 {
		f.stream.Close()
	}
}

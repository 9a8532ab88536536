// Package format tests that colony still reads the messages that earlier
// releases have left in NSQ.
//
// Each file in testdata/v1 is the exact body of one NSQ message, as commit
// 1f08de1 wrote it. A program used that commit's public API against a real nsqd,
// shut its services down, and saved with a go-nsq consumer what was left there.
// The tests name the topics on which it found them. Instance "shop-1" of service
// "shop" sent every event, and "billing" is the service that failed:
//
//   - queued.bin: three events of one Publish, in one bundle
//   - namespaced.bin: an event in a namespace, whose content type is no NSQ name
//   - to-name.bin: an event with ToName
//   - retry.bin: an event that has failed twice, and waits for its third attempt
//   - delayed.bin: an event whose NotBefore was about three seconds ahead
//   - dead-letter.bin: an event that has failed all of its three attempts
//
// A retry holds the time at which it is due, which colony takes from the clock.
// So the program was built with an overlay (go build -overlay) that set the
// standard library's time.Now back to 2 January 2020. Neither colony's source nor
// the bytes were edited, and every message is due on any clock that shows a later
// day.
//
// Never write these files again with newer code. A new format gets a directory of
// its own beside v1.
package format

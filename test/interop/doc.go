// Package interop tests colony against go-nsq's Consumer and Producer, in both
// directions, so that a team can adopt it one service at a time. It has no API.
package interop

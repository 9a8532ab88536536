// Package cache tests the shared cache and cached queries through the public
// API, on real nsqd. It has no code of its own.
package cache

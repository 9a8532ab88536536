// Package cluster tests colony on clusters as people run them: with mistakes in
// their addresses, several nsqlookupd, unusual flags and failing disks.
package cluster

// Package upgrade tests a deploy from the last release: instances built from
// that commit run beside instances built from the working tree.
package upgrade

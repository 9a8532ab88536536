// Package upgrade tests a deploy from the first release: instances built from
// that commit run beside instances built from the working tree.
package upgrade

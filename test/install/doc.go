// Package install tests colony as a new user gets it: from outside the
// repository, by the README's steps and with the README's program.
package install

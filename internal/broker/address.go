package broker

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"
	"unicode"
)

// An address is where an HTTP server listens.
type address struct {
	host, port string
	secure     bool
}

func (a address) String() string { return net.JoinHostPort(a.host, a.port) }

// parseAddresses reads addresses as people write them: with or without a
// scheme or port, several in one string, or as "0.0.0.0/4161".
func parseAddresses(texts []string, defaultPort string) ([]address, error) {
	all := strings.Join(texts, ",")
	if strings.Contains(all, "@") {
		// The text may hold a password, so the error must not repeat any of it.
		return nil, errors.New("an address contains a user name; NSQ takes its secret from AuthSecret")
	}
	var addresses []address
	for _, text := range strings.FieldsFunc(all, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		a, err := parseAddress(text, defaultPort)
		if err != nil {
			return nil, fmt.Errorf("address %q: %w; write it as host:%s", text, err, defaultPort)
		}
		addresses = append(addresses, a)
	}
	return addresses, nil
}

func parseAddress(text, defaultPort string) (address, error) {
	if !strings.Contains(text, "://") {
		text = "http://" + text
	}
	u, err := url.Parse(text)
	if err != nil {
		return address{}, errors.Unwrap(err)
	}
	a := address{host: dialable(u.Hostname()), port: u.Port(), secure: u.Scheme == "https"}
	path := strings.Trim(u.Path, "/")
	if a.port == "" {
		a.port, path = path, ""
	}
	if a.port == "" && a.secure {
		a.port = "443" // NSQ's usual ports speak plain HTTP, so this is a proxy
	} else if a.port == "" {
		a.port = defaultPort
	}
	switch port, err := strconv.ParseUint(a.port, 10, 16); {
	case u.Scheme != "http" && !a.secure:
		return address{}, errors.New("it is not an HTTP address")
	case err != nil || port == 0:
		return address{}, fmt.Errorf("%q is not a port", a.port)
	case path != "":
		return address{}, errors.New("it has a path")
	case isNumber(a.host):
		return address{}, errors.New("it has no host")
	}
	return a, nil
}

func isNumber(s string) bool { return strings.Trim(s, "0123456789") == "" }

// dialable turns a host that means "every interface" into this machine.
func dialable(host string) string {
	if host == "" || net.ParseIP(host).IsUnspecified() {
		return "127.0.0.1"
	}
	return host
}

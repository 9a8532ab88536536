// Worker is a service instance that takes commands on its standard input, and
// shuts down when that ends. It must compile against the first release too.
//
// It prints "ok RESULT" or "error TEXT" once it is live and after each command,
// and "ran CONTENT-TYPE PAYLOAD" for each event that it has handled.
package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/colonymq/colony"
)

func main() {
	ctx := context.Background()
	s, err := colony.Open(ctx, colony.Config{Lookupd: os.Args[1:2], Name: os.Args[2], ID: os.Args[3]})
	if err != nil {
		log.Fatal(err)
	}
	if s.Name == "app" {
		err = serve(s)
	}
	report("", err)
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		report(obey(ctx, s, strings.Fields(lines.Text())))
	}
	if err := s.Shutdown(ctx); err != nil {
		log.Fatal(err)
	}
}

func report(result string, err error) {
	if err != nil {
		fmt.Printf("error %q\n", err)
	} else {
		fmt.Printf("ok %s\n", result)
	}
}

func serve(s *colony.Service) error {
	// Events are slow and some fail once, so that replicas also pass retries and
	// hand-backs to each other.
	event := func(_ context.Context, m colony.Message) ([]byte, error) {
		time.Sleep(5 * time.Millisecond)
		if m.Attempt == 1 && strings.HasSuffix(string(m.Payload), "/7") {
			return nil, errors.New("a first attempt")
		}
		fmt.Printf("ran %s %s\n", m.ContentType, m.Payload)
		return nil, nil
	}
	answer := func(_ context.Context, m colony.Message) ([]byte, error) { return m.Payload, nil }
	retry := colony.Retry(10, 50*time.Millisecond)
	return errors.Join(
		s.Handle("unicast", event, retry, colony.Concurrency(1)),
		s.Handle("multicast", event, retry, colony.Broadcast()),
		s.Handle("direct", event, retry),
		s.Handle("ask", answer),
		s.Handle("ask-"+s.ID, answer),
	)
}

func obey(ctx context.Context, s *colony.Service, args []string) (string, error) {
	switch verb, args := args[0], args[1:]; verb {
	case "publish": // CONTENT-TYPE TAG COUNT [ID] sends TAG/0, TAG/1 and so on
		count, err := strconv.Atoi(args[2])
		if err != nil {
			return "", err
		}
		ms := make([]colony.Message, count)
		for i := range ms {
			ms[i] = colony.Message{ContentType: args[0], Payload: fmt.Appendf(nil, "%s/%d", args[1], i)}
			if len(args) > 3 {
				ms[i].ToName, ms[i].ToID = "app", args[3]
			}
		}
		// Half travel alone, and half together.
		for _, m := range ms[:count/2] {
			if err := s.Publish(ctx, m); err != nil {
				return "", err
			}
		}
		return "", s.Publish(ctx, ms[count/2:]...)
	case "call": // CONTENT-TYPE PAYLOAD
		response, err := s.Call(ctx, colony.Message{ContentType: args[0], Payload: []byte(args[1])})
		return string(response.Payload), err
	case "set": // KEY VALUE
		return "", s.Cache().Set(ctx, args[0], []byte(args[1]), 0)
	case "get": // KEY; a miss is empty
		value, _, err := s.Cache().Get(ctx, args[0])
		return string(value), err
	default:
		return "", fmt.Errorf("unknown command %q", verb)
	}
}

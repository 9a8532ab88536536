package colony_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/colonymq/colony"
)

// A response may have 64 MiB, whatever nsqd's --max-msg-size is. A request must fit that limit.
func ExampleService_Call_largeResponse() {
	open, stop := startNSQ()
	defer stop()
	shop, reports := open("shop", "1"), open("reports", "1")

	check(reports.Handle("export", func(context.Context, colony.Message) ([]byte, error) {
		return make([]byte, 5<<20), nil
	}))

	response, err := shop.Call(ctx, shop.NewMessage("export", nil))
	check(err)
	fmt.Println(len(response.Payload)>>20, "MiB")

	_, err = shop.Call(ctx, shop.NewMessage("export", response.Payload))
	fmt.Println(errors.Is(err, colony.ErrTooLarge))
	// Output:
	// 5 MiB
	// true
}

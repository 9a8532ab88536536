package embedded_test

import (
	"fmt"
	"log"

	"github.com/colonymq/colony/embedded"
)

func ExampleStart() {
	cluster, err := embedded.Start(embedded.Config{Nodes: 2})
	if err != nil {
		log.Fatal(err)
	}
	defer cluster.Close()

	// Services find the nodes through cluster.Lookupd().
	fmt.Println(len(cluster.NSQD()), "nsqd are running")
	// Output: 2 nsqd are running
}

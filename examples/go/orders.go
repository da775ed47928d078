// A worker for queue:orders.new, made of generated stubs. docs/workers.md explains it.
//
//	orders [HOST:PORT]
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	api "spanmq.io/api/spanmq/v1"
)

// work may run more than once for an order, so a repeat must be harmless.
func work(body []byte) error {
	var order struct{ Item string }
	if err := json.Unmarshal(body, &order); err != nil {
		return err
	}
	if order.Item == "" {
		return errors.New("it has no item")
	}
	_, err := fmt.Println("invoiced", order.Item)
	return err
}

func handle(broker api.BrokerClient, delivery *api.Delivery) (err error) {
	failure := work(delivery.Body)
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	if failure != nil {
		log.Printf("order %s failed: %q", delivery.Id, failure)
		_, err = broker.Nack(ctx, &api.NackRequest{Tokens: []string{delivery.Token}})
	} else {
		_, err = broker.Ack(ctx, &api.AckRequest{Tokens: []string{delivery.Token}})
	}
	return err
}

// consume returns nil when the broker says to stay away.
func consume(broker api.BrokerClient) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	stream, err := broker.Consume(ctx)
	if err != nil {
		return err
	}
	// If this fails, Recv says why.
	_ = stream.Send(&api.ConsumeRequest{Subscribe: &api.Subscribe{Destination: "queue:orders.new"}})
	for {
		response, err := stream.Recv()
		if err != nil || response.Quit != nil {
			return err
		}
		for _, delivery := range response.Deliveries {
			if err := handle(broker, delivery); err != nil {
				return err
			}
		}
	}
}

func main() {
	server := "localhost:7400"
	if len(os.Args) > 1 {
		server = os.Args[1]
	}
	// Pings find a connection that has died in silence.
	pings := grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 20 * time.Second})
	connection, err := grpc.Dial(server, grpc.WithInsecure(), pings)
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()
	for {
		switch err := consume(api.NewBrokerClient(connection)); status.Code(err) {
		case codes.OK:
			return
		case codes.Unavailable, codes.DeadlineExceeded, codes.FailedPrecondition:
			// A new subscription brings back whatever was not acknowledged. The last is a stale token:
			// an order timed out, and those that wait behind it here may have gone to another worker.
			log.Printf("reconnecting: %v", err)
			time.Sleep(time.Second)
		default:
			log.Fatal(err)
		}
	}
}

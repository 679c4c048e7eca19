// Stores two chunks in kvloft and reads them back, with nothing but gRPC. It works in the same way
// in any language, and over TCP. docs/protocol.md says how to build it.
package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"flag"
	"fmt"
	"io"
	"log"
	"time"

	"google.golang.org/grpc"

	pb "example/kvloftv1"
)

const (
	keyBytes     = 16
	chunkTokens  = 2
	chunkBytes   = 3 << 20
	messageBytes = 1 << 20
)

// chainKeys packs one key for each whole chunk, as the Python and C++ clients derive them.
func chainKeys(tokens []uint32, salt string) []byte {
	var keys []byte
	parent := sha256.Sum256([]byte("kvloft.key.v1" + salt))
	for ; len(tokens) >= chunkTokens; tokens = tokens[chunkTokens:] {
		input := binary.LittleEndian.AppendUint32(parent[:keyBytes:keyBytes], chunkTokens)
		for _, token := range tokens[:chunkTokens] {
			input = binary.LittleEndian.AppendUint32(input, token)
		}
		parent = sha256.Sum256(input)
		keys = append(keys, parent[:keyBytes]...)
	}
	return keys
}

// put returns how many leading chunks are now held.
func put(ctx context.Context, cache pb.CacheClient, namespace, keys, data []byte) (uint32, error) {
	stream, err := cache.Put(ctx)
	if err != nil {
		return 0, err
	}
	// Send fails once the daemon has answered, and CloseAndRecv then has that answer.
	err = stream.Send(&pb.PutRequest{NamespaceId: namespace, Keys: keys})
	for rest := bytes.NewBuffer(data); err == nil && rest.Len() > 0; {
		err = stream.Send(&pb.PutRequest{Data: rest.Next(messageBytes)})
	}
	response, err := stream.CloseAndRecv()
	return response.GetCount(), err
}

// get returns the leading chunks that are held, joined. A miss is no error.
func get(ctx context.Context, cache pb.CacheClient, namespace, keys []byte) ([]byte, error) {
	stream, err := cache.Get(ctx, &pb.GetRequest{NamespaceId: namespace, Keys: keys})
	if err != nil {
		return nil, err
	}
	var data []byte
	for {
		response, err := stream.Recv()
		if err == io.EOF {
			return data, nil
		}
		if err != nil {
			return nil, err
		}
		data = append(data, response.Data...)
	}
}

func run(address string) error {
	connection, err := grpc.Dial(address, grpc.WithInsecure())
	if err != nil {
		return err
	}
	defer connection.Close()
	cache := pb.NewCacheClient(connection)
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()

	opened, err := cache.OpenNamespace(ctx, &pb.OpenNamespaceRequest{
		Name:        "go-example",
		ChunkTokens: chunkTokens,
		Groups:      []*pb.Group{{ChunkBytes: chunkBytes}},
	})
	if err != nil {
		return err
	}
	keys := chainKeys([]uint32{1, 2, 3, 4, 5}, "")
	data := append(bytes.Repeat([]byte("a"), chunkBytes), bytes.Repeat([]byte("b"), chunkBytes)...)
	held, err := put(ctx, cache, opened.NamespaceId, keys, data)
	if err != nil {
		return err
	}
	found, err := get(ctx, cache, opened.NamespaceId, keys)
	if err != nil {
		return err
	}
	fmt.Printf("%d chunks held, %d read, equal: %t\n",
		held, len(found)/chunkBytes, bytes.Equal(found, data))
	return nil
}

func main() {
	address := flag.String("address", "unix:///run/kvloft/kvloft.sock", "unix://PATH or HOST:PORT")
	flag.Parse()
	if err := run(*address); err != nil {
		log.Fatal(err)
	}
}

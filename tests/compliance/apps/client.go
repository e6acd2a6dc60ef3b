// client ADDRESS makes 2000 connections to an echo server from 200 goroutines, and counts those that echo.
package main

import (
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"time"
)

const workers, each = 200, 10

func echo(address, text string) error {
	conn, err := net.DialTimeout("tcp", address, 30*time.Second)
	if err != nil {
		return err
	}
	defer conn.Close()
	if local := conn.LocalAddr().(*net.TCPAddr); !local.IP.IsPrivate() {
		return fmt.Errorf("%v is not the container's address", local)
	}
	conn.SetDeadline(time.Now().Add(30 * time.Second))
	if _, err = io.WriteString(conn, text); err != nil {
		return err
	}
	reply := make([]byte, len(text))
	if _, err = io.ReadFull(conn, reply); err == nil && string(reply) != text {
		return fmt.Errorf("sent %q, got %q", text, reply)
	}
	return err
}

func main() {
	results := make(chan error)
	for w := 0; w < workers; w++ {
		go func(w int) {
			for i := 0; i < each; i++ {
				results <- echo(os.Args[1], fmt.Sprint(w, i))
			}
		}(w)
	}
	bad, first := 0, ""
	for i := 0; i < workers*each; i++ {
		if err := <-results; err != nil {
			if bad++; bad == 1 {
				first = ": " + err.Error()
			}
		}
		if i%20 == 0 {
			runtime.GC() // makes the runtime signal its threads
		}
	}
	fmt.Printf("%d good, %d bad%s\n", workers*each-bad, bad, first)
}

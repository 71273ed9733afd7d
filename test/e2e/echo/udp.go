package main

import (
	"bytes"
	"fmt"
	"log"
	"net"
	"time"
)

// datagramBytes is more than fits a packet, so both directions are fragmented.
const datagramBytes = 4000

// serveUDP answers each datagram with its sender's address, padded to the same size.
func serveUDP(addr string) {
	conn, err := net.ListenPacket("udp4", addr)
	for datagram := make([]byte, datagramBytes); err == nil; {
		var n int
		var from net.Addr
		if n, from, err = conn.ReadFrom(datagram); err == nil {
			_, _ = conn.WriteTo(fmt.Appendf(nil, "%-*s", n, from.(*net.UDPAddr).IP), from)
		}
	}
	log.Fatal(err)
}

// askUDP prints the address under which a server sees this client.
func askUDP(addr string) error {
	conn, err := net.Dial("udp4", addr)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(2 * time.Second))
	datagram := make([]byte, datagramBytes)
	if _, err := conn.Write(datagram); err != nil {
		return err
	}
	if n, err := conn.Read(datagram); err != nil {
		return err
	} else if n != datagramBytes {
		return fmt.Errorf("%s answered with %d of %d bytes", addr, n, datagramBytes)
	}
	fmt.Printf("%s\n", bytes.TrimSpace(datagram))
	return nil
}

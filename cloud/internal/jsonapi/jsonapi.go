// Package jsonapi calls the providers that speak plain JSON over HTTP.
package jsonapi

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	certutil "k8s.io/client-go/util/cert"
)

const maxAnswerBytes, maxErrorBytes = 64 << 20, 600

// NewClient trusts the authorities in a file or, without one, the host's.
func NewClient(caFile string) (*http.Client, error) {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	if caFile != "" {
		roots, err := certutil.NewPool(caFile)
		if err != nil {
			return nil, err
		}
		transport.TLSClientConfig = &tls.Config{RootCAs: roots}
	}
	return &http.Client{Transport: transport}, nil
}

// An Error is an answer that is no success.
type Error struct {
	Status  int
	Message string
}

func (e *Error) Error() string { return e.Message }

// Is reports whether an error is an answer with a status.
func Is(err error, status int) bool {
	answer, ok := errors.AsType[*Error](err)
	return ok && answer.Status == status
}

// NewRequest encodes body unless it is nil.
func NewRequest(ctx context.Context, method, url string, body any) (*http.Request, error) {
	var encoded bytes.Buffer
	if body != nil {
		if err := json.NewEncoder(&encoded).Encode(body); err != nil {
			return nil, err
		}
	}
	request, err := http.NewRequestWithContext(ctx, method, url, &encoded)
	if err != nil {
		return nil, err
	}
	if request.Header.Set("Accept", "application/json"); body != nil {
		request.Header.Set("Content-Type", "application/json")
	}
	return request, nil
}

// Do decodes the answer into out unless that is nil.
func Do(client *http.Client, request *http.Request, out any) error {
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode/100 != 2 {
		text, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorBytes))
		return &Error{response.StatusCode, fmt.Sprintf("%s %s: %s: %s", request.Method, request.URL.Path, response.Status, strings.Join(strings.Fields(string(text)), " "))}
	}
	if out == nil {
		return nil
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, maxAnswerBytes)).Decode(out); err != nil {
		return fmt.Errorf("%s %s: reading the answer: %w", request.Method, request.URL.Path, err)
	}
	return nil
}

package store

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/status"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/klog/v2"
)

// translate turns a failure of etcd into the Status that tells a client what to do. The library's own
// storage errors, which the registry interprets, and errors from callbacks pass unchanged.
func translate(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	var etcdErr rpctypes.EtcdError
	if _, fromGRPC := status.FromError(err); !fromGRPC && !errors.As(err, &etcdErr) {
		return err
	}
	switch {
	case errors.Is(err, rpctypes.ErrRequestTooLarge), errors.Is(err, rpctypes.ErrTooManyOps):
		return apierrors.NewRequestEntityTooLargeError(fmt.Sprintf("a stored object may take at most %d bytes", MaxObjectBytes))
	case errors.Is(err, rpctypes.ErrCompacted):
		return apierrors.NewResourceExpired("the resource version is too old")
	case errors.Is(err, rpctypes.ErrFutureRev):
		return apierrors.NewTimeoutError("the resource version is ahead of the store", 1)
	case errors.Is(err, rpctypes.ErrTooManyRequests):
		return apierrors.NewTooManyRequests("the store is busy", 1)
	case errors.Is(err, rpctypes.ErrNoSpace):
		return full("the store is full and takes no new data")
	}
	if ctx.Err() == nil {
		klog.FromContext(ctx).Error(err, "The store failed a request")
	}
	// No Retry-After: the write may have happened, so a client must not repeat it blindly.
	return apierrors.NewTimeoutError("the store did not answer; the request may or may not have taken effect", 0)
}

func full(message string) error {
	refusal := apierrors.NewServiceUnavailable(message)
	refusal.ErrStatus.Code = http.StatusInsufficientStorage
	return refusal
}

// IsFull reports whether a write was refused because the store has no room.
func IsFull(err error) bool {
	var refusal *apierrors.StatusError
	return errors.As(err, &refusal) && refusal.ErrStatus.Code == http.StatusInsufficientStorage
}

// translated is storage whose errors never quote etcd.
type translated struct {
	storage.Interface
	disk disk
}

func (s translated) Create(ctx context.Context, key string, obj, out runtime.Object, ttl uint64) error {
	if err := s.disk.check(roomToCreate); err != nil {
		return err
	}
	return translate(ctx, s.Interface.Create(ctx, key, obj, out, ttl))
}

func (s translated) Delete(ctx context.Context, key string, out runtime.Object, preconditions *storage.Preconditions,
	validate storage.ValidateObjectFunc, suggestion runtime.Object, opts storage.DeleteOptions) error {
	return translate(ctx, s.Interface.Delete(ctx, key, out, preconditions, validate, suggestion, opts))
}

func (s translated) Get(ctx context.Context, key string, opts storage.GetOptions, out runtime.Object) error {
	return translate(ctx, s.Interface.Get(ctx, key, opts, out))
}

func (s translated) GetList(ctx context.Context, key string, opts storage.ListOptions, out runtime.Object) error {
	return translate(ctx, s.Interface.GetList(ctx, key, opts, out))
}

func (s translated) GuaranteedUpdate(ctx context.Context, key string, out runtime.Object, ignoreNotFound bool,
	preconditions *storage.Preconditions, update storage.UpdateFunc, suggestion runtime.Object) error {
	return translate(ctx, s.Interface.GuaranteedUpdate(ctx, key, out, ignoreNotFound, preconditions, update, suggestion))
}

func (s translated) Watch(ctx context.Context, key string, opts storage.ListOptions) (watch.Interface, error) {
	w, err := s.Interface.Watch(ctx, key, opts)
	return w, translate(ctx, err)
}

package store

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
)

func TestEtcdsErrorsBecomeStatuses(t *testing.T) {
	for cause, want := range map[error]int32{
		rpctypes.ErrRequestTooLarge: 413, rpctypes.ErrCompacted: 410, rpctypes.ErrTooManyRequests: 429, rpctypes.ErrNoSpace: 507,
		rpctypes.ErrNoLeader: 504, rpctypes.ErrTimeout: 504, rpctypes.ErrGRPCStopped: 504,
	} {
		status, ok := errors.AsType[*apierrors.StatusError](translate(t.Context(), cause))
		if !ok || status.ErrStatus.Code != want || strings.Contains(status.Error(), "etcd") {
			t.Errorf("%v became %v, want a %d that does not quote etcd", cause, status, want)
		}
	}
	if err := translate(t.Context(), storage.NewKeyNotFoundError("a", 0)); !storage.IsNotFound(err) {
		t.Errorf("an error for the registry to interpret became %v", err)
	}
}

func TestAWatchThatIsNotReadIsEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, ended := watch.NewFakeWithOptions(watch.FakeOptions{ChannelSize: 100}), false
		relay(t.Context(), source, func() { ended = true })
		time.Sleep(time.Hour)
		if synctest.Wait(); ended {
			t.Fatal("a quiet watch was ended")
		}
		for range 100 {
			source.Add(&corev1.Pod{})
		}
		time.Sleep(slowWatcherLimit + time.Second)
		if synctest.Wait(); !ended || !source.IsStopped() {
			t.Error("the watch still queues events")
		}
	})
}

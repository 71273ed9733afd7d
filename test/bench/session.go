package main

import (
	"context"
	"fmt"
	"net"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"wherry.dev/wherry/test/lab"
)

const (
	namespace = metav1.NamespaceDefault
	port      = 8080
)

// A session does to one system what its users would.
type session struct {
	host   *lab.Host
	client kubernetes.Interface
}

// connect starts a system, and waits until it has written a kubeconfig.
func (s *session) connect(ctx context.Context, system system) (config *rest.Config, err error) {
	if err := system.start(ctx, s.host); err != nil {
		return nil, err
	}
	if wait.PollUntilContextCancel(ctx, 100*time.Millisecond, true, func(context.Context) (bool, error) {
		config, err = s.host.Kubeconfig()
		return err == nil, nil
	}) != nil {
		return nil, err
	}
	config.ContentType = runtime.ContentTypeProtobuf
	s.client, err = kubernetes.NewForConfig(config)
	return config, err
}

func template(app string) corev1.PodTemplateSpec {
	return corev1.PodTemplateSpec{
		Name: app, Labels: map[string]string{"app": app},
		Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "main", Image: lab.Image, Command: []string{"httpd", "-f", "-p", fmt.Sprint(port)}}}},
	}
}

// firstPod keeps trying, as an impatient user would, until the cluster takes a pod and runs it.
func (s *session) firstPod(ctx context.Context) error {
	var last error
	if wait.PollUntilContextCancel(ctx, 25*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		config, err := s.host.Kubeconfig()
		if err == nil {
			s.client, err = kubernetes.NewForConfig(config)
		}
		if err == nil {
			err = s.createPod(ctx, "first")
		}
		last = err
		return err == nil, nil
	}) != nil {
		return last
	}
	return s.awaitReady(ctx, "first", 1)
}

func (s *session) createPod(ctx context.Context, name string) error {
	t := template(name)
	_, err := s.client.CoreV1().Pods(namespace).Create(ctx, &corev1.Pod{ObjectMeta: t.ObjectMeta, Spec: t.Spec}, metav1.CreateOptions{})
	return err
}

func (s *session) awaitReady(ctx context.Context, app string, count int) error {
	watch, err := s.client.CoreV1().Pods(namespace).Watch(ctx, metav1.ListOptions{LabelSelector: "app=" + app, ResourceVersion: "0"})
	if err != nil {
		return err
	}
	defer watch.Stop()
	ready := sets.New[string]()
	for event := range watch.ResultChan() {
		pod, ok := event.Object.(*corev1.Pod)
		if ok && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue }) {
			if ready.Insert(pod.Name); len(ready) == count {
				return nil
			}
		}
	}
	return fmt.Errorf("the watch ended with %d of %d pods ready", len(ready), count)
}

func (s *session) pod(ctx context.Context, name string) error {
	if err := s.createPod(ctx, name); err != nil {
		return err
	}
	return s.awaitReady(ctx, name, 1)
}

func (s *session) deployment(ctx context.Context, name string) error {
	const replicas = 50
	d := newDeployment(name+"-many", replicas)
	d.Spec.Template.Spec.TerminationGracePeriodSeconds = new(int64(1))
	if _, err := s.client.AppsV1().Deployments(namespace).Create(ctx, d, metav1.CreateOptions{}); err != nil {
		return err
	}
	return s.awaitReady(ctx, d.Name, replicas)
}

// removeDeployments returns once their pods are gone, and the host has stopped clearing up.
func (s *session) removeDeployments(ctx context.Context) error {
	if err := s.client.AppsV1().Deployments(namespace).DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{}); err != nil {
		return err
	}
	return wait.PollUntilContextCancel(ctx, time.Second, false, func(ctx context.Context) (bool, error) {
		left, err := s.client.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{LabelSelector: appsv1.DefaultDeploymentUniqueLabelKey})
		if err != nil || len(left.Items) > 0 {
			return false, err
		}
		const window, quiet = 2 * time.Second, 400 * time.Millisecond
		used, err := surveyOver(ctx, s.host, nil, window)
		return used.cpu < quiet, err
	})
}

func (s *session) service(ctx context.Context, name string) error {
	service, err := s.client.CoreV1().Services(namespace).Create(ctx, newService(name, "first"), metav1.CreateOptions{})
	if err != nil {
		return err
	}
	return wait.PollUntilContextCancel(ctx, 2*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		// Before the rules are in, a packet may simply vanish.
		ctx, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
		defer cancel()
		conn, err := s.host.DialContext(ctx, "tcp", net.JoinHostPort(service.Spec.ClusterIP, fmt.Sprint(port)))
		if err != nil {
			return false, nil
		}
		return true, conn.Close()
	})
}

func (s *session) writes(ctx context.Context, name string) error {
	const clients, total = 8, 2000
	group, ctx := errgroup.WithContext(ctx)
	for client := range clients {
		group.Go(func() error {
			for i := range total / clients {
				if _, err := s.client.CoreV1().ConfigMaps(namespace).Create(ctx, &corev1.ConfigMap{
					Name: fmt.Sprintf("%s-%d-%d", name, client, i), Data: map[string]string{"key": "value"},
				}, metav1.CreateOptions{}); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}

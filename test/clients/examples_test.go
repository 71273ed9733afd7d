package clients

import (
	"context"
	"fmt"
	"log"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

func listNodes(ctx context.Context) error {
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(
		clientcmd.NewDefaultClientConfigLoadingRules(), &clientcmd.ConfigOverrides{CurrentContext: "wherry"})
	config, err := loader.ClientConfig()
	if err != nil {
		return err
	}
	nodes, err := kubernetes.NewForConfigOrDie(config).CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, node := range nodes.Items {
		fmt.Println(node.Name)
	}
	return nil
}

func Example_clientGo() {
	if err := listNodes(context.Background()); err != nil {
		log.Fatal(err)
	}
	// Output: node-1
}

// labelNamespaces gives each namespace a team, if it has none.
func labelNamespaces(ctx context.Context) error {
	manager, err := ctrl.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{Metrics: server.Options{BindAddress: "0"}})
	if err != nil {
		return err
	}
	api := manager.GetClient()
	err = ctrl.NewControllerManagedBy(manager).For(&corev1.Namespace{}).Complete(
		reconcile.Func(func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
			var namespace corev1.Namespace
			if err := api.Get(ctx, request.NamespacedName, &namespace); err != nil || namespace.Labels["team"] != "" {
				return ctrl.Result{}, client.IgnoreNotFound(err)
			}
			metav1.SetMetaDataLabel(&namespace.ObjectMeta, "team", "unassigned")
			return ctrl.Result{}, api.Update(ctx, &namespace)
		}))
	if err != nil {
		return err
	}
	return manager.Start(ctx)
}

func Example_controllerRuntime() {
	ctx, stop := context.WithCancel(context.Background())
	stopped := make(chan error)
	go func() { stopped <- labelNamespaces(ctx) }()
	namespaces := kubernetes.NewForConfigOrDie(ctrl.GetConfigOrDie()).CoreV1().Namespaces()
	err := wait.PollUntilContextTimeout(ctx, 20*time.Millisecond, time.Minute, true, func(ctx context.Context) (bool, error) {
		namespace, err := namespaces.Get(ctx, "default", metav1.GetOptions{})
		return err == nil && namespace.Labels["team"] == "unassigned", err
	})
	stop()
	fmt.Println(err, <-stopped)
	// Output: <nil> <nil>
}

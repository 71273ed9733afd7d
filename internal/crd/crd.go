// Package crd installs the definitions of Wherry's own kinds.
package crd

import (
	"context"
	"fmt"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-api/pkg/apis/apiextensions/v1"
	apiextensionsclient "k8s.io/apiextensions-api/pkg/client/clientset/clientset/typed/apiextensions/v1"
	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"
)

const poll, patience = 50 * time.Millisecond, 30 * time.Second

// Define applies definitions in YAML, and waits until they are established.
func Define(ctx context.Context, config *rest.Config, manifests ...[]byte) error {
	config = rest.CopyConfig(config)
	config.QPS = -1
	client, err := apiextensionsclient.NewForConfig(config)
	if err != nil {
		return err
	}
	definitions := client.CustomResourceDefinitions()
	for _, manifest := range manifests {
		var named metav1.PartialObjectMetadata
		if err := yaml.Unmarshal(manifest, &named); err != nil {
			return err
		}
		if _, err := definitions.Patch(ctx, named.Name, types.ApplyPatchType, manifest, metav1.PatchOptions{FieldManager: "wherry", Force: new(true)}); err != nil {
			return err
		}
		if err := wait.PollUntilContextTimeout(ctx, poll, patience, true, func(ctx context.Context) (bool, error) {
			stored, err := definitions.Get(ctx, named.Name, metav1.GetOptions{})
			return err == nil && apihelpers.IsCRDConditionTrue(stored, apiextensionsv1.Established), err
		}); err != nil {
			return fmt.Errorf("waiting for %s: %w", named.Name, err)
		}
	}
	return nil
}

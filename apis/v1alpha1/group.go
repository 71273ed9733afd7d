// Package v1alpha1 holds Wherry's own kinds, which are served as custom resources.
//
// +kubebuilder:object:generate=true
// +groupName=wherry.dev
package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// GroupVersion is that of the kinds in this package.
var GroupVersion = schema.GroupVersion{Group: "wherry.dev", Version: "v1alpha1"}

// AddToScheme registers the kinds.
func AddToScheme(scheme *runtime.Scheme) error {
	scheme.AddKnownTypes(GroupVersion, &JoinToken{}, &JoinTokenList{}, &Machine{}, &MachineList{}, &MachinePool{}, &MachinePoolList{})
	metav1.AddToGroupVersion(scheme, GroupVersion)
	return nil
}

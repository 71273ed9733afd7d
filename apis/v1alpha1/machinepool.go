package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// A MachinePool keeps a number of Machines, and replaces them one at a time when its template changes.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster
// +kubebuilder:subresource:status
// +kubebuilder:subresource:scale:specpath=.spec.replicas,statuspath=.status.replicas,selectorpath=.status.selector
// +kubebuilder:validation:XValidation:rule="self.metadata.name.matches('^[a-z][-a-z0-9]{0,39}$')",message="the name must start with a letter, have no dots, and be at most 40 characters long"
// +kubebuilder:printcolumn:name=Desired,type=integer,JSONPath=.spec.replicas
// +kubebuilder:printcolumn:name=Ready,type=integer,JSONPath=.status.readyReplicas
// +kubebuilder:printcolumn:name=Up-To-Date,type=integer,JSONPath=.status.updatedReplicas
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=.metadata.creationTimestamp
// +kubebuilder:printcolumn:name=Message,type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].message`
type MachinePool struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec MachinePoolSpec `json:"spec"`
	// +optional
	Status MachinePoolStatus `json:"status,omitzero"`
}

// MachinePoolSpec says how many machines there should be, and of what kind.
type MachinePoolSpec struct {
	// +optional
	// +kubebuilder:default=1
	// +kubebuilder:validation:Minimum=0
	// +kubebuilder:validation:Maximum=500
	Replicas int32 `json:"replicas"`
	// Autoscale lets the pool change its own replicas.
	Autoscale *Autoscale `json:"autoscale,omitempty"`
	// +kubebuilder:validation:XValidation:rule="self.role == 'Node'",message="a pool makes only nodes, since replacing servers by itself could lose the cluster"
	Template MachineSpec `json:"template"`
}

// Autoscale has a pool grow for pods that fit nowhere, and shrink when its nodes are empty.
//
// +kubebuilder:validation:XValidation:rule="self.min <= self.max",message="min must not exceed max"
type Autoscale struct {
	// +kubebuilder:validation:Minimum=0
	Min int32 `json:"min"`
	// +kubebuilder:validation:Maximum=500
	Max int32 `json:"max"`
	// EmptySeconds is how long a node must have had only DaemonSets' pods.
	//
	// +kubebuilder:default=600
	// +kubebuilder:validation:Minimum=1
	EmptySeconds int32 `json:"emptySeconds,omitempty"`
}

// MachinePoolStatus counts the machines that are neither broken nor being deleted.
type MachinePoolStatus struct {
	Replicas        int32  `json:"replicas"`
	ReadyReplicas   int32  `json:"readyReplicas"`
	UpdatedReplicas int32  `json:"updatedReplicas"`
	Selector        string `json:"selector,omitempty"`
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// MachinePoolList is a list of MachinePools.
//
// +kubebuilder:object:root=true
type MachinePoolList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []MachinePool `json:"items"`
}

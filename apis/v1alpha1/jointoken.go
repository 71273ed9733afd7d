package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// A JoinToken lets hosts join the cluster. Deleting it revokes it; nodes that have joined stay.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name=Expires,type=string,JSONPath=.spec.expires
// +kubebuilder:printcolumn:name=Single-Use,type=boolean,JSONPath=.spec.singleUse
// +kubebuilder:printcolumn:name=Control-Plane,type=boolean,JSONPath=.spec.controlPlane
// +kubebuilder:printcolumn:name=Used-By,type=string,JSONPath=.status.usedBy
type JoinToken struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   JoinTokenSpec   `json:"spec"`
	Status JoinTokenStatus `json:"status,omitempty"`
}

// JoinTokenSpec says who may join, and until when.
type JoinTokenSpec struct {
	// SecretHash is the SHA-256 of the token's secret, in hexadecimal. The secret itself is not stored.
	//
	// +kubebuilder:validation:Pattern=`^[0-9a-f]{64}$`
	SecretHash string `json:"secretHash"`
	// Expires is when the token stops working.
	Expires metav1.Time `json:"expires"`
	// SingleUse lets only one node join.
	SingleUse bool `json:"singleUse,omitempty"`
	// ControlPlane lets hosts join as servers too. A server is given all of the cluster's keys.
	ControlPlane bool `json:"controlPlane,omitempty"`
}

// JoinTokenStatus says what has become of a single-use token.
type JoinTokenStatus struct {
	// UsedBy is the node that has used it.
	UsedBy string `json:"usedBy,omitempty"`
	// UsedKey is the fingerprint of that node's key. Only it may repeat a join that was cut short.
	UsedKey string `json:"usedKey,omitempty"`
}

// JoinTokenList is a list of JoinTokens.
//
// +kubebuilder:object:root=true
type JoinTokenList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []JoinToken `json:"items"`
}

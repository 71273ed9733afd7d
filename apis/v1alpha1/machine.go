package v1alpha1

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	// DeleteDataAnnotation, set to "true", lets a Machine that holds data be deleted with it.
	DeleteDataAnnotation = "wherry.dev/delete-data"
	// PoolLabel names the pool of a Machine and of its Node.
	PoolLabel = "wherry.dev/pool"
	// ReadyCondition is on Machines and MachinePools.
	ReadyCondition = "Ready"
)

// A Machine is a host that wherry-cloud makes, and that joins as the Node of the same name.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster
// +kubebuilder:subresource:status
// +kubebuilder:validation:XValidation:rule="self.metadata.name.matches('^[a-z][-a-z0-9]{0,52}$')",message="the name must start with a letter, have no dots, and be at most 53 characters long"
// +kubebuilder:printcolumn:name=Phase,type=string,JSONPath=.status.phase
// +kubebuilder:printcolumn:name=Role,type=string,JSONPath=.spec.role
// +kubebuilder:printcolumn:name=Internal-IP,type=string,JSONPath=`.status.addresses[?(@.type=="InternalIP")].address`
// +kubebuilder:printcolumn:name=External-IP,type=string,JSONPath=`.status.addresses[?(@.type=="ExternalIP")].address`
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=.metadata.creationTimestamp
// +kubebuilder:printcolumn:name=Message,type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].message`
// +kubebuilder:printcolumn:name=Provider-ID,type=string,JSONPath=.status.providerID,priority=1
type Machine struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="a Machine cannot change: make another"
	Spec   MachineSpec   `json:"spec"`
	Status MachineStatus `json:"status,omitempty"`
}

// A Role is what a machine runs.
//
// +kubebuilder:validation:Enum=Node;Server;NewCluster
type Role string

const (
	// RoleNode joins this cluster as a node.
	RoleNode Role = "Node"
	// RoleServer joins it as a further server.
	RoleServer Role = "Server"
	// RoleNewCluster is the first server of another cluster.
	RoleNewCluster Role = "NewCluster"
)

// MachineSpec says where a machine is made, and how it starts Wherry.
//
// +kubebuilder:validation:XValidation:rule="[has(self.libvirt), has(self.aws), has(self.azure), has(self.gce), has(self.ovirt)].exists_one(x, x)",message="exactly one of libvirt, aws, azure, gce and ovirt must be set"
// +kubebuilder:validation:XValidation:rule="self.role != 'Node' || !has(self.aws) || !(has(self.aws.dataVolumeGiB) || has(self.aws.reservedIP))",message="aws.dataVolumeGiB and aws.reservedIP are for servers"
// +kubebuilder:validation:XValidation:rule="!has(self.azure) || has(self.sshKeys)",message="Azure makes no machine without sshKeys"
// +kubebuilder:validation:XValidation:rule="!has(self.azure) || has(self.azure.image) || has(self.flatcar)",message="azure needs an image, or flatcar"
type MachineSpec struct {
	// +kubebuilder:default=Node
	Role Role `json:"role,omitempty"`
	// Labels are put on the Node.
	//
	// +kubebuilder:validation:MaxProperties=64
	Labels map[string]string `json:"labels,omitempty"`
	Binary Binary            `json:"binary"`
	// JoinURL is where the machine reaches the API. The default is the address of a server.
	//
	// +kubebuilder:validation:MaxLength=300
	// +kubebuilder:validation:Pattern=`^https://[-.a-zA-Z0-9]+(:[0-9]+)?$`
	JoinURL string `json:"joinURL,omitempty"`
	// SSHKeys may log in as the image's usual user.
	//
	// +kubebuilder:validation:MinItems=1
	// +kubebuilder:validation:MaxItems=8
	// +kubebuilder:validation:items:MaxLength=1024
	// +kubebuilder:validation:items:Pattern=`^[^\r\n]+$`
	SSHKeys []string `json:"sshKeys,omitempty"`
	// Flatcar has the machine set up by Ignition. Without it, the image must have cloud-init.
	Flatcar *Flatcar `json:"flatcar,omitempty"`

	Libvirt *LibvirtMachine `json:"libvirt,omitempty"`
	AWS     *AWSMachine     `json:"aws,omitempty"`
	Azure   *AzureMachine   `json:"azure,omitempty"`
	GCE     *GCEMachine     `json:"gce,omitempty"`
	OVirt   *OVirtMachine   `json:"ovirt,omitempty"`
}

// Binary is where a machine gets wherry.
type Binary struct {
	// +kubebuilder:validation:MaxLength=2048
	// +kubebuilder:validation:Pattern=`^https?://\S+$`
	URL string `json:"url"`
	// +kubebuilder:validation:Pattern=`^[0-9a-f]{64}$`
	SHA256 string `json:"sha256"`
}

// Flatcar describes a machine that runs Flatcar Container Linux.
type Flatcar struct {
	// Channel is the one that it updates from, and on Azure also the one that it is made from.
	//
	// +kubebuilder:default=stable
	// +kubebuilder:validation:Enum=stable;beta;alpha
	Channel string `json:"channel,omitempty"`
}

// A MachinePhase sums up a Machine's state.
type MachinePhase string

const (
	// MachineProvisioning is being made by its provider.
	MachineProvisioning MachinePhase = "Provisioning"
	// MachineBooting exists, and has not been a ready node yet.
	MachineBooting MachinePhase = "Booting"
	// MachineRunning has been a ready node, or has no need to be one.
	MachineRunning MachinePhase = "Running"
	// MachineFailed exists, and will not be a node.
	MachineFailed MachinePhase = "Failed"
	// MachineLost is gone, by its provider's word.
	MachineLost MachinePhase = "Lost"
	// MachineDeleting is being drained or removed.
	MachineDeleting MachinePhase = "Deleting"
)

// MachineStatus is what has become of a machine.
type MachineStatus struct {
	Phase      MachinePhase         `json:"phase,omitempty"`
	ProviderID string               `json:"providerID,omitempty"`
	Zone       string               `json:"zone,omitempty"`
	Addresses  []corev1.NodeAddress `json:"addresses,omitempty"`
	// Provisioned is when the provider had done its part.
	Provisioned *metav1.Time `json:"provisioned,omitempty"`
	// Joined says that the machine has been a node.
	Joined bool `json:"joined,omitempty"`
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// MachineList is a list of Machines.
//
// +kubebuilder:object:root=true
type MachineList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []Machine `json:"items"`
}

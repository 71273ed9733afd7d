package v1alpha1

// Size is that of a machine on a hypervisor.
type Size struct {
	// +kubebuilder:default=2
	// +kubebuilder:validation:Minimum=1
	CPUs int32 `json:"cpus,omitempty"`
	// +kubebuilder:default=2048
	// +kubebuilder:validation:Minimum=128
	MemoryMiB int32 `json:"memoryMiB,omitempty"`
}

// A LibvirtMachine is a domain whose disk is a layer on a base image.
type LibvirtMachine struct {
	Size `json:",inline"`
	// BaseImage names a volume of the storage pool.
	//
	// +kubebuilder:validation:MinLength=1
	BaseImage string `json:"baseImage"`
	// DiskGiB is raised to the size of the base image.
	//
	// +kubebuilder:default=20
	// +kubebuilder:validation:Minimum=1
	DiskGiB int32 `json:"diskGiB,omitempty"`
	// +kubebuilder:default=default
	Network string `json:"network,omitempty"`
	// DirectBoot is for a base image that has no boot loader.
	DirectBoot *DirectBoot `json:"directBoot,omitempty"`
}

// DirectBoot names volumes of the storage pool to boot from.
type DirectBoot struct {
	Kernel  string `json:"kernel"`
	Initrd  string `json:"initrd"`
	Cmdline string `json:"cmdline"`
}

// An AWSMachine is an EC2 instance.
type AWSMachine struct {
	// +kubebuilder:validation:Pattern=`^ami-[0-9a-f]+$`
	Image string `json:"image"`
	// +kubebuilder:validation:MinLength=1
	InstanceType string `json:"instanceType"`
	// Subnet must be in the VPC of the cloud config.
	//
	// +kubebuilder:validation:Pattern=`^subnet-[0-9a-f]+$`
	Subnet string `json:"subnet"`
	// +kubebuilder:default=20
	// +kubebuilder:validation:Minimum=1
	DiskGiB int32 `json:"diskGiB,omitempty"`
	// AllowedRanges reach SSH, the cluster's own ports and node ports. The VPC reaches all ports anyway.
	//
	// +kubebuilder:validation:MaxItems=8
	// +kubebuilder:validation:items:MaxLength=18
	// +kubebuilder:validation:XValidation:rule="self.all(r, isCIDR(r) && cidr(r).ip().family() == 4)",message="each must be an IPv4 range, such as 10.0.0.0/8"
	AllowedRanges []string `json:"allowedRanges,omitempty"`
	// DataVolumeGiB gives a server a volume for its data folder, which outlives the instance.
	//
	// +kubebuilder:validation:Minimum=1
	DataVolumeGiB int32 `json:"dataVolumeGiB,omitempty"`
	// ReservedIP is a server's Elastic IP: auto for a new one, or one that you have allocated and that stays yours.
	//
	// +kubebuilder:validation:MaxLength=15
	// +kubebuilder:validation:XValidation:rule="self == 'auto' || isIP(self)",message="must be auto, or an address"
	ReservedIP string `json:"reservedIP,omitempty"`
}

// An AzureMachine is a virtual machine in the subnet of the cloud config.
type AzureMachine struct {
	// +kubebuilder:validation:MinLength=1
	Size string `json:"size"`
	// Image is PUBLISHER:OFFER:SKU:VERSION. The default is Flatcar's, for amd64.
	//
	// +kubebuilder:validation:Pattern=`^[^:]+(:[^:]+){3}$`
	Image string `json:"image,omitempty"`
	// +kubebuilder:default=30
	// +kubebuilder:validation:Minimum=1
	DiskGiB int32 `json:"diskGiB,omitempty"`
	// +kubebuilder:validation:Enum="1";"2";"3"
	Zone string `json:"zone,omitempty"`
}

// A GCEMachine is a Compute Engine instance.
type GCEMachine struct {
	// Zone must be in the region of the cloud config.
	//
	// +kubebuilder:validation:Pattern=`^[a-z][-a-z0-9]+$`
	Zone string `json:"zone"`
	// +kubebuilder:validation:Pattern=`^[a-z][-a-z0-9]+$`
	MachineType string `json:"machineType"`
	// Image is a path such as projects/ubuntu-os-cloud/global/images/family/NAME.
	//
	// +kubebuilder:validation:MinLength=1
	Image string `json:"image"`
	// +kubebuilder:default=20
	// +kubebuilder:validation:Minimum=1
	DiskGiB  int32 `json:"diskGiB,omitempty"`
	PublicIP bool  `json:"publicIP,omitempty"`
}

// An OVirtMachine is a virtual machine from a template, with the template's disks and networks.
type OVirtMachine struct {
	Size `json:",inline"`
	// +kubebuilder:validation:MinLength=1
	Template string `json:"template"`
	// +kubebuilder:validation:MinLength=1
	Cluster string `json:"cluster"`
}

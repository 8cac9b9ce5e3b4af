; Copies between two arrays of one shape and any strides, in pieces of 1, 2, 4 or 8 bytes.
; It is LLVM IR because an artifact takes strided arguments where there is no MLIR.
;
; %axes holds, for each of %rank axes from the innermost: the size, then the strides in bytes of
; the target and of the source. There is at least one axis.

target triple = "nvptx64-nvidia-cuda"

define ptx_kernel void @strided_copy(
    ptr %target, ptr %source, ptr %axes, i64 %rank, i64 %count, i64 %width) {
entry:
  %block32 = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %threads32 = call i32 @llvm.nvvm.read.ptx.sreg.ntid.x()
  %thread32 = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %block = zext i32 %block32 to i64
  %threads = zext i32 %threads32 to i64
  %thread = zext i32 %thread32 to i64
  %first = mul i64 %block, %threads
  %piece = add i64 %first, %thread
  %is_inside = icmp ult i64 %piece, %count
  br i1 %is_inside, label %locate, label %done

locate:
  %axis = phi i64 [0, %entry], [%next_axis, %locate]
  %rest = phi i64 [%piece, %entry], [%outer, %locate]
  %to_outer = phi ptr [%target, %entry], [%to, %locate]
  %from_outer = phi ptr [%source, %entry], [%from, %locate]
  %size_at = getelementptr [3 x i64], ptr %axes, i64 %axis, i64 0
  %to_stride_at = getelementptr [3 x i64], ptr %axes, i64 %axis, i64 1
  %from_stride_at = getelementptr [3 x i64], ptr %axes, i64 %axis, i64 2
  %size = load i64, ptr %size_at, align 8
  %to_stride = load i64, ptr %to_stride_at, align 8
  %from_stride = load i64, ptr %from_stride_at, align 8
  %outer = udiv i64 %rest, %size
  %index = urem i64 %rest, %size
  %to_offset = mul i64 %index, %to_stride
  %from_offset = mul i64 %index, %from_stride
  %to = getelementptr i8, ptr %to_outer, i64 %to_offset
  %from = getelementptr i8, ptr %from_outer, i64 %from_offset
  %next_axis = add i64 %axis, 1
  %has_more = icmp ult i64 %next_axis, %rank
  br i1 %has_more, label %locate, label %copy

copy:
  switch i64 %width, label %copy1 [i64 2, label %copy2  i64 4, label %copy4  i64 8, label %copy8]

copy1:
  %value1 = load i8, ptr %from, align 1
  store i8 %value1, ptr %to, align 1
  br label %done

copy2:
  %value2 = load i16, ptr %from, align 2
  store i16 %value2, ptr %to, align 2
  br label %done

copy4:
  %value4 = load i32, ptr %from, align 4
  store i32 %value4, ptr %to, align 4
  br label %done

copy8:
  %value8 = load i64, ptr %from, align 8
  store i64 %value8, ptr %to, align 8
  br label %done

done:
  ret void
}

declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ntid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()

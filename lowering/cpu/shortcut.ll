; Makes a call whose arguments have the types of an earlier one. CPython calls it as a builtin.
; It is LLVM IR because an artifact is called where there is no MLIR.
;
; `%call` is the tuple `_Call` of `stagec/runtime/cpu/shortcut.py`, which describes its items. A
; step that gives false has met an argument that does not fit, or has left an exception.

; The header of an object, by Python's stable ABI, and that of an array, by NumPy's.
%object = type { i64, ptr }  ; references, type
%array = type {
  %object,
  ptr,  ; 1 data
  i32,  ; 2 rank
  ptr,  ; 3 shape
  ptr,  ; 4 strides
  ptr,  ; 5 base
  ptr,  ; 6 dtype
  i32   ; 7 flags
}

; Objects that stand for arrays: their class or null, one to copy, and the offsets of their slots.
; The first slot holds the array, and the second must hold None.
%wrapper = type { ptr, ptr, i64, [0 x i64] }  ; class, model, count, offsets

; A context that is ready for the program's entry.
%standing = type { i64, ptr, ptr }  ; is_taken, entry, context

@_Py_NoneStruct = external global %object

declare ptr @PyArray_NewLikeArray(ptr, i32, ptr, i32)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare i32 @PyCallable_Check(ptr)
declare ptr @PyErr_Occurred()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_CallFunctionObjArgs(ptr, ...)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare i64 @PyTuple_Size(ptr)
declare ptr @PyType_GenericAlloc(ptr, i64)
declare void @Py_DecRef(ptr)  ; This and the next do nothing for null.
declare void @Py_IncRef(ptr)
declare i32 @memcmp(ptr, ptr, i64)

; A tuple of the results for a tuple of arguments, or None if those do not fit.
define ptr @stagec_shortcut(ptr %call, ptr %arguments) nounwind {
start:
  %models = call ptr @PyTuple_GetItem(ptr %call, i64 0)
  %allocators = call ptr @PyTuple_GetItem(ptr %call, i64 1)
  %wrapper = call ptr @words_of(ptr %call, i64 2)
  %input_count = call i64 @PyTuple_Size(ptr %models)
  %result_count = call i64 @PyTuple_Size(ptr %allocators)
  %count = add i64 %input_count, %result_count
  ; The references that this call owns: to the arrays of the arguments, and then to the results.
  %held = alloca ptr, i64 %count
  %fields = alloca ptr, i64 %count
  %given = call i64 @PyTuple_Size(ptr %arguments)
  %are_as_many = icmp eq i64 %given, %input_count
  br i1 %are_as_many, label %next, label %refuse

next:
  %i = phi i64 [0, %start], [%after, %keep]
  %after = add i64 %i, 1
  %is_last = icmp eq i64 %i, %count
  %is_input = icmp ult i64 %i, %input_count
  br i1 %is_last, label %run, label %choose

choose:
  %field = getelementptr ptr, ptr %fields, i64 %i
  br i1 %is_input, label %input, label %result

input:
  %argument = call ptr @PyTuple_GetItem(ptr %arguments, i64 %i)
  %model = call ptr @PyTuple_GetItem(ptr %models, i64 %i)
  %taken = call ptr @take_input(ptr %argument, ptr %model, ptr %wrapper, ptr %field)
  br label %keep

result:
  %position = sub i64 %i, %input_count
  %allocator = call ptr @PyTuple_GetItem(ptr %allocators, i64 %position)
  %made = call ptr @make_result(ptr %allocator, ptr %wrapper, ptr %field)
  br label %keep

keep:
  %object = phi ptr [%taken, %input], [%made, %result]
  %place = getelementptr ptr, ptr %held, i64 %i
  store ptr %object, ptr %place
  %is_missing = icmp eq ptr %object, null
  br i1 %is_missing, label %abandon, label %next

run:
  %has_run = call i1 @run(ptr %call, ptr %fields, i64 %count)
  br i1 %has_run, label %finish, label %abandon

finish:
  %results = getelementptr ptr, ptr %held, i64 %input_count
  %tuple = call ptr @tuple_of(ptr %results, i64 %result_count)
  call void @release(ptr %held, i64 %count)
  ret ptr %tuple

abandon:
  call void @release(ptr %held, i64 %i)
  br label %refuse

refuse:
  %error = call ptr @PyErr_Occurred()
  %has_failed = icmp ne ptr %error, null
  %answer = select i1 %has_failed, ptr null, ptr @_Py_NoneStruct
  call void @Py_IncRef(ptr %answer)
  ret ptr %answer
}

; A reference to the array of `argument` if it fits, or null. `field` gets where its address is.
define internal ptr @take_input(ptr %argument, ptr %model, ptr %wrapper, ptr %field) nounwind {
  %array = call ptr @unwrap(ptr %argument, ptr %wrapper)
  %is_missing = icmp eq ptr %array, null
  br i1 %is_missing, label %refuse, label %check

check:
  %fits = call i1 @fits(ptr %array, ptr %model)
  br i1 %fits, label %accept, label %refuse

accept:
  %data = getelementptr %array, ptr %array, i64 0, i32 1
  store ptr %data, ptr %field
  call void @Py_IncRef(ptr %array)  ; Its wrapper may drop it while the kernels run.
  ret ptr %array

refuse:
  ret ptr null
}

; What a wrapper stands for, which may be null, or any other argument itself.
define internal ptr @unwrap(ptr %argument, ptr %wrapper) nounwind {
  %class = load ptr, ptr %wrapper
  %type = call ptr @type_of(ptr %argument)
  %is_wrapped = icmp eq ptr %type, %class
  br i1 %is_wrapped, label %open, label %plain

plain:
  ret ptr %argument

open:
  %array_slot = call ptr @slot(ptr %argument, ptr %wrapper, i64 0)
  %veto_slot = call ptr @slot(ptr %argument, ptr %wrapper, i64 1)
  %array = load ptr, ptr %array_slot
  %veto = load ptr, ptr %veto_slot
  %is_valid = icmp eq ptr %veto, @_Py_NoneStruct
  %answer = select i1 %is_valid, ptr %array, ptr null
  ret ptr %answer
}

; Whether an object is a contiguous and aligned array with the dtype and the shape of `model`.
define internal i1 @fits(ptr %object, ptr %model) nounwind {
  %type = call ptr @type_of(ptr %object)
  %array_type = call ptr @type_of(ptr %model)
  %is_array = icmp eq ptr %type, %array_type
  br i1 %is_array, label %headers, label %refuse

headers:
  %given = load %array, ptr %object
  %wanted = load %array, ptr %model
  %rank = extractvalue %array %given, 2
  %wanted_rank = extractvalue %array %wanted, 2
  %dtype = extractvalue %array %given, 6
  %wanted_dtype = extractvalue %array %wanted, 6
  %flags = extractvalue %array %given, 7
  %dense_flags = and i32 %flags, u0x101  ; NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_ALIGNED
  %is_dense = icmp eq i32 %dense_flags, u0x101
  %has_rank = icmp eq i32 %rank, %wanted_rank
  %has_dtype = icmp eq ptr %dtype, %wanted_dtype
  %has_both = and i1 %has_rank, %has_dtype
  %may_fit = and i1 %has_both, %is_dense
  br i1 %may_fit, label %shapes, label %refuse

shapes:
  %shape = extractvalue %array %given, 3
  %wanted_shape = extractvalue %array %wanted, 3
  %axes = zext i32 %rank to i64
  %bytes = mul i64 %axes, 8
  %order = call i32 @memcmp(ptr %shape, ptr %wanted_shape, i64 %bytes)
  %has_shape = icmp eq i32 %order, 0
  ret i1 %has_shape

refuse:
  ret i1 false
}

; A reference to a new result, or null. `field` gets where the address of its data is.
define internal ptr @make_result(ptr %allocator, ptr %wrapper, ptr %field) nounwind {
  %class = load ptr, ptr %wrapper
  %array = call ptr @allocate(ptr %allocator)
  %data = getelementptr %array, ptr %array, i64 0, i32 1
  store ptr %data, ptr %field
  %has_failed = icmp eq ptr %array, null
  %is_plain = icmp eq ptr %class, null
  %is_done = or i1 %has_failed, %is_plain
  br i1 %is_done, label %plain, label %wrap

plain:
  ret ptr %array

wrap:
  %wrapped = call ptr @wrap(ptr %array, ptr %class, ptr %wrapper)
  call void @Py_DecRef(ptr %array)
  ret ptr %wrapped
}

; A reference to a new array, or null. `allocator` is a function that makes it, or a model of it.
define internal ptr @allocate(ptr %allocator) nounwind {
  %answer = call i32 @PyCallable_Check(ptr %allocator)
  %is_model = icmp eq i32 %answer, 0
  br i1 %is_model, label %model, label %function

model:
  %like = call ptr @PyArray_NewLikeArray(ptr %allocator, i32 0, ptr null, i32 0)  ; Row-major.
  ret ptr %like

function:
  %made = call ptr @PyObject_CallNoArgs(ptr %allocator)
  ret ptr %made
}

; A reference to a copy of the wrapper's model that holds `array`, or null.
define internal ptr @wrap(ptr %array, ptr %class, ptr %wrapper) nounwind {
start:
  %fields = load %wrapper, ptr %wrapper
  %model = extractvalue %wrapper %fields, 1
  %count = extractvalue %wrapper %fields, 2
  %object = call ptr @PyType_GenericAlloc(ptr %class, i64 0)
  %has_failed = icmp eq ptr %object, null
  br i1 %has_failed, label %done, label %fill

fill:
  %i = phi i64 [0, %start], [%after, %fill]
  %source = call ptr @slot(ptr %model, ptr %wrapper, i64 %i)
  %target = call ptr @slot(ptr %object, ptr %wrapper, i64 %i)
  %usual = load ptr, ptr %source
  %is_first = icmp eq i64 %i, 0
  %value = select i1 %is_first, ptr %array, ptr %usual
  call void @Py_IncRef(ptr %value)
  store ptr %value, ptr %target
  %after = add i64 %i, 1
  %is_full = icmp eq i64 %after, %count
  br i1 %is_full, label %done, label %fill

done:
  ret ptr %object
}

; Runs the program in the standing context, without the GIL. If that context is taken, or a check
; fails in it, Python makes the run, and so raises the check's error.
define internal i1 @run(ptr %call, ptr %fields, i64 %count) nounwind {
  %standing = call ptr @words_of(ptr %call, i64 3)
  %was_taken = atomicrmw xchg ptr %standing, i64 1 acquire
  %was_free = icmp eq i64 %was_taken, 0
  br i1 %was_free, label %here, label %in_python

here:
  %ready = load %standing, ptr %standing
  %entry = extractvalue %standing %ready, 1
  %context = extractvalue %standing %ready, 2
  %thread = call ptr @PyEval_SaveThread()
  call void %entry(ptr %context, ptr %fields)
  %failed_check = load i64, ptr %context
  store atomic i64 0, ptr %standing release, align 8
  call void @PyEval_RestoreThread(ptr %thread)
  %has_passed = icmp eq i64 %failed_check, 0
  br i1 %has_passed, label %done, label %in_python

done:
  ret i1 true

in_python:
  %length = mul i64 %count, 8
  %packed = call ptr @PyBytes_FromStringAndSize(ptr %fields, i64 %length)
  %is_missing = icmp eq ptr %packed, null
  br i1 %is_missing, label %refuse, label %ask

ask:
  %run = call ptr @PyTuple_GetItem(ptr %call, i64 4)
  %answer = call ptr (ptr, ...) @PyObject_CallFunctionObjArgs(ptr %run, ptr %packed, ptr null)
  call void @Py_DecRef(ptr %packed)
  call void @Py_DecRef(ptr %answer)
  %has_run = icmp ne ptr %answer, null
  ret i1 %has_run

refuse:
  ret i1 false
}

; A reference to a new tuple of these objects, or null.
define internal ptr @tuple_of(ptr %objects, i64 %count) nounwind {
start:
  %tuple = call ptr @PyTuple_New(i64 %count)
  %has_failed = icmp eq ptr %tuple, null
  br i1 %has_failed, label %done, label %next

next:
  %i = phi i64 [0, %start], [%after, %set]
  %is_last = icmp eq i64 %i, %count
  br i1 %is_last, label %done, label %set

set:
  %place = getelementptr ptr, ptr %objects, i64 %i
  %object = load ptr, ptr %place
  call void @Py_IncRef(ptr %object)
  call i32 @PyTuple_SetItem(ptr %tuple, i64 %i, ptr %object)
  %after = add i64 %i, 1
  br label %next

done:
  ret ptr %tuple
}

define internal void @release(ptr %objects, i64 %count) nounwind {
start:
  br label %next

next:
  %i = phi i64 [0, %start], [%after, %drop]
  %is_last = icmp eq i64 %i, %count
  br i1 %is_last, label %done, label %drop

drop:
  %place = getelementptr ptr, ptr %objects, i64 %i
  %object = load ptr, ptr %place
  call void @Py_DecRef(ptr %object)
  %after = add i64 %i, 1
  br label %next

done:
  ret void
}

define internal ptr @type_of(ptr %object) nounwind {
  %field = getelementptr %object, ptr %object, i64 0, i32 1
  %type = load ptr, ptr %field
  ret ptr %type
}

; The address of a slot of a wrapper, by its number.
define internal ptr @slot(ptr %object, ptr %wrapper, i64 %number) nounwind {
  %entry = getelementptr %wrapper, ptr %wrapper, i64 0, i32 3, i64 %number
  %offset = load i64, ptr %entry
  %slot = getelementptr i8, ptr %object, i64 %offset
  ret ptr %slot
}

; The data of the array at a position of `call`.
define internal ptr @words_of(ptr %call, i64 %position) nounwind {
  %array = call ptr @PyTuple_GetItem(ptr %call, i64 %position)
  %field = getelementptr %array, ptr %array, i64 0, i32 1
  %data = load ptr, ptr %field
  ret ptr %data
}
